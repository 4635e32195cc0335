"""The names, types and shapes of what is saved, and whether two saves hold the same tensors."""

from __future__ import annotations

import ctypes
import os
import re
import sys
from collections import OrderedDict
from itertools import count, islice
from typing import Any, Callable, Iterable, Iterator

from . import waste

MOST_TENSORS = 30_000
UNNAMED = "(a tensor)"
_MOST_LAYOUTS = 256
_MOST_DEPTH = 12
_MOST_LIST_ITEMS = 4096  # A longer list holds data, such as a sampler's order.
_SAMPLED_TENSORS, _SAMPLED_BYTES, _REMEMBERED_STATES = 4, 256, 16
_DIGITS = re.compile(r"\d+")

_layouts: dict[object, int] = {}
_states: OrderedDict[object, tuple[int, list[Any]]] = OrderedDict()
_state_numbers = count(1)
new_layouts: list[dict[str, Any]] = []
"""Events that are yet to be written."""


def forget() -> None:
    """Drop all that is remembered. A weak reference must not outlive torch."""
    _states.clear()
    _layouts.clear()
    new_layouts.clear()


def layout_of_state(state: Any, file: str, size_bytes: int, trained_bytes: int) -> int | None:
    """Number the list of a state's tensors. Only the first state of its kind is walked in full."""
    first = next(_tensors_in(state, "", 0), None)
    if first is None:
        return None
    kind = _DIGITS.sub("", os.path.basename(file)), first[0], size_bytes.bit_length()

    def describe() -> Iterator[tuple[Any, ...]]:
        return ((name, each.dtype, each.shape) for name, each in _tensors_in(state, "", 0))

    def measure() -> dict[str, int]:
        own = [each for _, each in islice(_tensors_in(state, "", 0), MOST_TENSORS + 1)]
        holds_more = size_bytes > 1.5 * trained_bytes > 0
        return waste.measured(own) if holds_more and len(own) <= MOST_TENSORS else {}

    return _layout(kind, describe, measure)


def layout_of_plan(plan: Any, trained_bytes: int) -> int | None:
    """Number the list of what a rank writes under DCP, with the part of each that is its own."""

    def describe() -> Iterator[tuple[Any, ...]]:
        for item in plan.items:
            data = item.tensor_data
            if data:
                yield item.index.fqn, data.properties.dtype, data.size, data.chunk.sizes

    def measure() -> dict[str, int]:
        items = [item.tensor_data for item in plan.items if item.tensor_data]
        return waste.measured_in_plan(items, trained_bytes)

    return _layout(len(plan.items), describe, measure)


def _layout(
    kind: object,
    describe: Callable[[], Iterable[tuple[Any, ...]]],
    measure: Callable[[], dict[str, int]],
) -> int | None:
    if kind not in _layouts and len(_layouts) < _MOST_LAYOUTS:
        _layouts[kind] = len(_layouts)
        tensors = list(islice(describe(), MOST_TENSORS))
        event = {"kind": "layout", "number": _layouts[kind], "tensors": tensors}
        new_layouts.append({**event, **measure()})
    return _layouts.get(kind)


def signature_of(state: Any) -> int | None:
    """Give a number that two states share if their first tensors are the very same, unchanged."""
    reductions = sys.modules["torch.multiprocessing.reductions"]
    marks, references = [], []
    for _, tensor in islice(_tensors_in(state, "", 0), _SAMPLED_TENSORS):
        local = getattr(tensor, "_local_tensor", tensor)
        if type(local).__name__ not in ("Tensor", "Parameter") or local.is_sparse:
            return None
        # The weak reference keeps no data, but stops another storage from getting this address.
        reference = reductions.StorageWeakRef(local.untyped_storage())
        references.append(reference)
        version = 0 if local.is_inference() else local._version
        marks.append((reference.cdata, local.storage_offset(), version, _hash_of_start(local)))
    if not marks:
        return None
    _forget_freed_states()
    number, _ = _states.setdefault(tuple(marks), (next(_state_numbers), references))
    if len(_states) > _REMEMBERED_STATES:
        _states.popitem(last=False)
    return number


def _forget_freed_states() -> None:
    """Drop the states that no save can hold again, since one of their tensors has been freed.

    A weak reference keeps a few bytes of the heap. They can lie next to the freed tensor's data,
    and then `malloc` cannot use that gap for the job's next aligned tensor of the same size.
    """
    for marks, (_, references) in list(_states.items()):
        if any(reference.expired() for reference in references):
            _states.pop(marks, None)


def _hash_of_start(tensor: Any) -> int:
    """A write through `.data` changes no version. On a GPU, looking would mean a wait."""
    if tensor.device.type != "cpu" or not tensor.is_contiguous():
        return 0
    held_bytes = tensor.untyped_storage().nbytes() - tensor.storage_offset() * tensor.element_size()
    size_bytes = min(_SAMPLED_BYTES, tensor.numel() * tensor.element_size(), held_bytes)
    return hash(ctypes.string_at(tensor.data_ptr(), size_bytes)) if size_bytes > 0 else 0


def _tensors_in(value: Any, prefix: str, depth: int) -> Iterator[tuple[str, Any]]:
    """Walk plain containers and modules, and call none of the job's own code."""
    torch: Any = sys.modules["torch"]
    if isinstance(value, torch.Tensor):
        yield prefix or UNNAMED, value
        return
    for key, item in _items_of(value, torch):
        if isinstance(item, torch.Tensor):
            yield f"{prefix}{key}", item
        elif depth < _MOST_DEPTH and not isinstance(item, (int, float, str)):
            yield from _tensors_in(item, f"{prefix}{key}.", depth + 1)


def _items_of(value: Any, torch: Any) -> Iterable[tuple[Any, Any]]:
    if isinstance(value, dict):
        return value.items()
    if isinstance(value, (list, tuple)) and len(value) <= _MOST_LIST_ITEMS:
        return enumerate(value)
    if isinstance(value, torch.nn.Module):
        return {**value._parameters, **value._buffers, **value._modules}.items()
    return ()
