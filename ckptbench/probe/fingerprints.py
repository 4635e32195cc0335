"""Checksums of a job's weights and optimizer state, which only a drill takes.

They are summed where the tensors lie, so nothing is copied off a GPU.
"""

from __future__ import annotations

import hashlib
import sys
from typing import Any, Iterable

_CHUNK_ELEMENTS = 2**22
_INTEGERS = {1: "uint8", 2: "int16", 4: "int32", 8: "int64"}


def fingerprint(trained: Any) -> dict[str, Any]:
    """Take an optimizer and its parameters, or DeepSpeed's engine, which hides both."""
    torch: Any = sys.modules["torch"]
    optimizer = getattr(trained, "basic_optimizer", trained)
    parameters = [each for group in optimizer.param_groups for each in group["params"]]
    places = {id(each): index for index, each in enumerate(parameters)}
    weights = parameters if optimizer is trained else list(trained.module.parameters())
    weights = [_local(each) for each in weights]
    state = {}
    for number, (parameter, entries) in enumerate(optimizer.state.items()):
        if isinstance(entries, dict):
            for name, value in entries.items():
                if isinstance(value, torch.Tensor):
                    state[places.get(id(parameter), -1), str(name), number] = _local(value)
    sums = _sums(list(state.values()))
    # A load may fill the state in another order.
    ordered = sorted((key[:2], own) for key, own in zip(state, sums))
    return {
        "weights": _digest(_sums(weights)),
        "optimizer": _digest(ordered),
        "has_moments": any(any(own) for each, own in zip(state.values(), sums) if each.numel() > 1),
        "weight_bytes": _size_of(weights),
        "optimizer_bytes": _size_of(state.values()),
    }


def _size_of(tensors: Iterable[Any]) -> int:
    return sum(each.numel() * each.element_size() for each in tensors)


def _local(tensor: Any) -> Any:
    """Give this rank's part of a tensor that ZeRO-3 or FSDP2 has sharded."""
    for name in ("ds_tensor", "_local_tensor"):
        part = getattr(tensor, name, None)
        if part is not None:
            return part.detach()
    return tensor.detach()


def _sums(tensors: list[Any]) -> list[list[int]]:
    """Add up the bits of each chunk as integers, which is exact in any order."""
    torch: Any = sys.modules["torch"]
    launched = []
    for tensor in tensors:
        dense = tensor.to_dense() if tensor.is_sparse else tensor
        kind = getattr(torch, _INTEGERS.get(dense.element_size(), "int64"))
        total = torch.int64 if kind is torch.int64 else torch.int32
        chunks = dense.reshape(-1).view(kind).split(_CHUNK_ELEMENTS) if dense.numel() else ()
        launched.append([chunk.sum(dtype=total) for chunk in chunks])
    return [[int(each) for each in own] for own in launched]


def _digest(values: Iterable[object]) -> str:
    return hashlib.blake2b(repr(values).encode(), digest_size=12).hexdigest()
