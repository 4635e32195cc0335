"""The bytes of a saved state that a resume would not need."""

from __future__ import annotations

import gc
import sys
from collections import Counter
from typing import Any, Sequence

from .handlers import reraise_if_from_a_handler

_LEAST_FROZEN_OVER_TRAINED = 3
"""A moving average also needs no gradient, but is only as large as the trained weights."""


def measured(tensors: Sequence[Any]) -> dict[str, int]:
    try:
        return {"unused_bytes": _unused_bytes(tensors), "frozen_bytes": _frozen_bytes(tensors)}
    except RuntimeError as error:  # A lazy device's tensors have no address.
        reraise_if_from_a_handler(error)
        return {}


def measured_in_plan(items: Sequence[Any], trained_bytes: int) -> dict[str, int]:
    """DCP's plan holds no tensors, so its items are matched to the parameters by their shapes."""
    torch: Any = sys.modules["torch"]
    element_bytes = [torch._utils._element_size(item.properties.dtype) for item in items]
    whole_bytes = sum(item.size.numel() * each for item, each in zip(items, element_bytes))
    if not whole_bytes > 1.5 * trained_bytes > 0:
        return {}
    frozen: Counter[object] = Counter()
    trained = 0
    for each in gc.get_objects():
        if issubclass(type(each), torch.Tensor) and isinstance(each, torch.nn.Parameter):
            frozen[each.dtype, each.shape] += not each.requires_grad
            trained += each.numel() * each.element_size() * each.requires_grad
    own_bytes = frozen_bytes = 0
    for item, each in zip(items, element_bytes):
        if frozen[item.properties.dtype, item.size] > 0:
            frozen[item.properties.dtype, item.size] -= 1
            own_bytes += item.chunk.sizes.numel() * each
            frozen_bytes += item.size.numel() * each
    return (
        {"frozen_bytes": own_bytes} if frozen_bytes > _LEAST_FROZEN_OVER_TRAINED * trained else {}
    )


def _unused_bytes(tensors: Sequence[Any]) -> int:
    """Count the bytes of their storages that none of these tensors covers."""
    unused: dict[int, int] = {}
    for each in filter(_is_plain, tensors):
        storage = each.untyped_storage()
        left = unused.get(storage.data_ptr(), storage.nbytes())
        unused[storage.data_ptr()] = max(left - each.numel() * each.element_size(), 0)
    return sum(unused.values())


def _frozen_bytes(tensors: Sequence[Any]) -> int:
    """Count those that are parameters with no gradient. It looks at every object in the process."""
    saved = {each.data_ptr() for each in filter(_is_plain, tensors)}
    kind = sys.modules["torch"].nn.Parameter
    sizes = {True: 0, False: 0}
    for each in gc.get_objects():
        if type(each) is kind and _is_plain(each) and each.data_ptr() in saved:
            sizes[each.requires_grad] += each.numel() * each.element_size()
    trained, frozen = sizes[True], sizes[False]
    return frozen if frozen > _LEAST_FROZEN_OVER_TRAINED * trained > 0 else 0


def _is_plain(tensor: Any) -> bool:
    torch: Any = sys.modules["torch"]
    is_dense = type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout == torch.strided
    return is_dense and not (tensor.is_nested or tensor.is_meta)
