"""Checksums of a job's tensors, which only a drill takes.

They are summed where the tensors lie, so next to nothing is copied off a GPU. A tensor's bits are
laid out as rows of integers. Its row sums and its column sums are each added up with a weight for
every place, so the checksum changes when values move. Integer sums are exact in any order.
"""

from __future__ import annotations

import base64
import functools
import hashlib
import struct
import sys
import zlib
from typing import Any, Iterable, Iterator, NamedTuple, Sequence

_COLUMNS = 1021
"""A prime, so that no usual shape lines up with it."""
_CPU_ROWS, _GPU_ROWS = 2**8, 2**16
"""On a CPU, so many rows stay in a core's cache from one sum to the other."""
_INTEGERS = {1: "uint8", 2: "int16"}
_SAMPLED_WEIGHTS = 4096
_WHOLE, _SHARD, _COPY, _UNKNOWN = "whole", "shard", "copy of a shard", "unknown"


class _Part(NamedTuple):
    key: tuple[Any, ...]
    tensor: Any
    share: str
    first: int
    """The place of its first value in the whole tensor."""


def fingerprint(trained: Any) -> dict[str, Any]:
    """Take an optimizer and its parameters, or DeepSpeed's engine, which hides both."""
    optimizer = optimizer_of(trained)
    parameters = [each for group in optimizer.param_groups for each in group["params"]]
    places = {id(each): index for index, each in enumerate(parameters)}
    own = parameters if optimizer is trained else trained.module.parameters()
    weights = [part for index, each in enumerate(own) for part in _parts_of((index,), each)]
    state = [
        part
        for parameter, entries in optimizer.state.items()
        for name, tensor in tensors_in(entries)
        for part in _parts_of((places.get(id(parameter), -1), name), tensor)
    ]
    state.sort(key=lambda part: part.key)  # A load may fill it in another order.
    weight_sums, sums = (_sums_of(each) for each in (weights, state))
    totals = {"weights": _totals(weights, weight_sums)}
    if optimizer is trained:  # DeepSpeed's optimizer has flat shards with padding.
        totals["optimizer"] = _totals(state, sums)
    return {
        "weights": digest(weight_sums),
        "optimizer": digest([(part.key, own) for part, own in zip(state, sums)]),
        "has_moments": any(any(own) for part, own in zip(state, sums) if part.tensor.numel() > 1),
        "weight_bytes": _size_of(weights),
        "optimizer_bytes": _size_of(state),
        "sample": _sample_of([part.tensor for part in weights]),
        "totals": {name: own for name, own in totals.items() if own},
    }


def optimizer_of(trained: Any) -> Any:
    return getattr(trained, "basic_optimizer", trained)


def tensors_in(value: Any, name: str = "", depth: int = 6) -> Iterator[tuple[str, Any]]:
    """Yield the tensors in nested containers, each after the keys that lead to it."""
    if isinstance(value, sys.modules["torch"].Tensor):
        yield name, value
    elif depth and isinstance(value, (list, tuple)):
        for index, each in enumerate(value):
            yield from tensors_in(each, f"{name}.{index}", depth - 1)
    elif depth and isinstance(value, dict):
        for key in sorted(filter(lambda key: isinstance(key, (str, int)), value), key=str):
            yield from tensors_in(value[key], f"{name}.{key}", depth - 1)


def digests_of(tensors: Sequence[Any]) -> list[str]:
    parts = [list(plain_parts(each)) for each in tensors]
    sums = iter(_sums_of([_Part((), part, _WHOLE, 0) for own in parts for part in own]))
    return [digest([(tuple(part.shape), next(sums)) for part in own]) for own in parts]


def digest(values: object) -> str:
    return hashlib.blake2b(repr(values).encode(), digest_size=12).hexdigest()


def plain_parts(tensor: Any) -> Iterator[Any]:
    """Yield the ordinary tensors that hold this rank's data of any kind of tensor."""
    torch: Any = sys.modules["torch"]
    if getattr(tensor, "ds_tensor", None) is not None:  # ZeRO-3
        inner = [tensor.ds_tensor]
    elif hasattr(tensor, "__tensor_flatten__"):  # DTensor, and torchao's quantized tensors
        inner = [getattr(tensor, name) for name in tensor.__tensor_flatten__()[0]]
    elif hasattr(tensor, "local_shards"):
        inner = [shard.tensor for shard in tensor.local_shards()]
    elif tensor.is_nested:
        inner = list(tensor.unbind())
    elif tensor.is_quantized:
        inner = [tensor.dequantize()]
    elif tensor.layout is not torch.strided:
        inner = [tensor.to_dense()]
    else:
        with torch._C.DisableTorchFunctionSubclass():
            is_lazy = torch.nn.parameter.is_lazy(tensor)
            # FSDP frees the memory of the parameters that a rank does not hold just now.
            has_data = not (is_lazy or tensor.is_meta) and tensor.untyped_storage().nbytes()
            plain = [tensor.detach().as_subclass(torch.Tensor)] if has_data else []
        yield from plain
        return
    yield from (
        part for each in inner if isinstance(each, torch.Tensor) for part in plain_parts(each)
    )


def _parts_of(key: tuple[Any, ...], tensor: Any) -> Iterator[_Part]:
    share, first = _share_of(tensor)
    for number, part in enumerate(plain_parts(tensor)):
        yield _Part((*key, number), part, share, first)


def _share_of(tensor: Any) -> tuple[str, int]:
    """Tell how a rank's data lies in the whole tensor, and give the place of its first value."""
    local = getattr(tensor, "_local_tensor", tensor)
    if (
        hasattr(local, "__tensor_flatten__")
        or hasattr(tensor, "ds_tensor")
        or hasattr(tensor, "local_shards")
    ):
        return _UNKNOWN, 0
    split = [
        at for at, each in enumerate(getattr(tensor, "placements", ())) if not each.is_replicate()
    ]
    if not split:
        return _WHOLE, 0
    placement, place = tensor.placements[split[0]], tensor.device_mesh.get_coordinate()
    if len(split) > 1 or type(placement).__name__ != "Shard" or placement.dim or not place:
        return _UNKNOWN, 0
    rows = -(-tensor.shape[0] // tensor.device_mesh.size(split[0]))
    is_a_copy = any(number for at, number in enumerate(place) if at != split[0])
    return _COPY if is_a_copy else _SHARD, place[split[0]] * rows * tensor.shape[1:].numel()


def _totals(parts: Sequence[_Part], sums: Sequence[Sequence[int]]) -> list[int] | None:
    """Add up the shards, and apart from them the whole tensors."""
    totals = {share: [0, 0] for share in (_SHARD, _WHOLE, _COPY)}
    for part, own in zip(parts, sums):
        if part.share == _UNKNOWN:
            return None
        weight = zlib.crc32(repr(part.key).encode()) | 1
        totals[part.share] = [(a + weight * b) % 2**32 for a, b in zip(totals[part.share], own)]
    return totals[_SHARD] + totals[_WHOLE]


def _sums_of(parts: Sequence[_Part]) -> list[list[int]]:
    """All are started before any is read, so a GPU is waited for only once."""
    return [each.tolist() for each in [_checksum(part.tensor, part.first) for part in parts]]


def _checksum(tensor: Any, first: int) -> Any:
    """The checksums of a tensor's shards add up to that of the whole."""
    torch: Any = sys.modules["torch"]
    kind = getattr(torch, _INTEGERS.get(tensor.element_size(), "int32"))
    flat = tensor.resolve_conj().contiguous().view(-1).view(kind)
    first_row, skipped = divmod(first * tensor.element_size() // flat.element_size(), _COLUMNS)
    head, rest = flat[: _COLUMNS - skipped], flat[_COLUMNS - skipped :]
    body, tail = rest[: len(rest) - len(rest) % _COLUMNS], rest[len(rest) - len(rest) % _COLUMNS :]
    blocks = [
        torch.nn.functional.pad(head, (skipped, _COLUMNS - skipped - len(head)))[None],
        *body.view(len(body) // _COLUMNS, _COLUMNS).split(
            _CPU_ROWS if flat.device.type == "cpu" else _GPU_ROWS
        ),
        torch.nn.functional.pad(tail, (0, _COLUMNS - len(tail)))[None],
    ]
    sums = [(each.sum(1, dtype=torch.int32), each.sum(0, dtype=torch.int32)) for each in blocks]
    rows, columns = zip(*sums)
    totals = (first_row, torch.cat(rows)), (0, torch.stack(columns).sum(0, dtype=torch.int32))
    weighted = [each * _place_weights(start, len(each), each.device) for start, each in totals]
    return torch.stack([each.sum(dtype=torch.int32) for each in weighted])


@functools.lru_cache(maxsize=256)
def _place_weights(first: int, count: int, device: Any) -> Any:
    """Make an odd number for each place, with no simple rule from one to the next."""
    torch: Any = sys.modules["torch"]
    with torch.inference_mode(False):
        mixed = torch.arange(first + 1, first + count + 1, device=device) * 0x9E3779B1 % 2**31
        return ((mixed ^ mixed >> 15) * 0x2C1B3C6D % 2**31 | 1).to(torch.int32)


def _sample_of(weights: Sequence[Any]) -> str:
    """Take evenly spread values, by which two runs that are not bit for bit can be compared."""
    floats = [each for each in weights if each.is_floating_point()]
    stride = sum(each.numel() for each in floats) // _SAMPLED_WEIGHTS | 1
    picked = [each.reshape(-1)[stride // 2 :: stride].float() for each in floats]
    values = [value for each in picked for value in each.tolist()]
    return base64.b64encode(struct.pack(f"<{len(values)}f", *values)).decode()


def _size_of(parts: Iterable[_Part]) -> int:
    return sum(part.tensor.numel() * part.tensor.element_size() for part in parts)
