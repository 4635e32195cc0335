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
from typing import Any, Iterable, Iterator, Sequence

_COLUMNS = 1021
"""A prime, so that no usual shape lines up with it."""
_CPU_ROWS, _GPU_ROWS = 2**8, 2**16
"""On a CPU, so many rows stay in a core's cache from one sum to the other."""
_INTEGERS = {1: "uint8", 2: "int16"}
_SAMPLED_WEIGHTS = 4096


def fingerprint(trained: Any) -> dict[str, Any]:
    """Take an optimizer and its parameters, or DeepSpeed's engine, which hides both."""
    optimizer = optimizer_of(trained)
    parameters = [each for group in optimizer.param_groups for each in group["params"]]
    places = {id(each): index for index, each in enumerate(parameters)}
    own = parameters if optimizer is trained else trained.module.parameters()
    weights = [part for each in own for part in plain_parts(each)]
    state = [
        ((places.get(id(parameter), -1), name, number), part)
        for parameter, entries in optimizer.state.items()
        for name, tensor in tensors_in(entries)
        for number, part in enumerate(plain_parts(tensor))
    ]
    parts = [part for _, part in state]
    sums = checksums(parts)
    return {
        "weights": digest(checksums(weights)),
        # A load may fill the state in another order.
        "optimizer": digest(sorted((key, own) for (key, _), own in zip(state, sums))),
        "has_moments": any(any(own) for each, own in zip(parts, sums) if each.numel() > 1),
        "weight_bytes": _size_of(weights),
        "optimizer_bytes": _size_of(parts),
        "sample": _sample_of(weights),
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
    sums = iter(checksums([part for own in parts for part in own]))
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


def checksums(tensors: Sequence[Any]) -> list[list[int]]:
    """All are started before any is read, so a GPU is waited for only once."""
    return [each.tolist() for each in [_checksum(tensor) for tensor in tensors]]


def _checksum(tensor: Any) -> Any:
    torch: Any = sys.modules["torch"]
    kind = getattr(torch, _INTEGERS.get(tensor.element_size(), "int32"))
    flat = tensor.resolve_conj().contiguous().view(-1).view(kind)
    most_rows = _CPU_ROWS if flat.device.type == "cpu" else _GPU_ROWS
    whole_rows, rest = divmod(len(flat), _COLUMNS)
    blocks = list(flat[: whole_rows * _COLUMNS].view(whole_rows, _COLUMNS).split(most_rows))
    blocks.append(
        torch.nn.functional.pad(flat[whole_rows * _COLUMNS :], (0, _COLUMNS - rest))[None]
    )
    sums = [(each.sum(1, dtype=torch.int32), each.sum(0, dtype=torch.int32)) for each in blocks]
    rows, columns = zip(*sums)
    totals = torch.cat(rows), torch.stack(columns).sum(0, dtype=torch.int32)
    weighted = [each * _place_weights(len(each), each.device) for each in totals]
    return torch.stack([each.sum(dtype=torch.int32) for each in weighted])


@functools.lru_cache(maxsize=256)
def _place_weights(count: int, device: Any) -> Any:
    """Make an odd number for each place, with no simple rule from one to the next."""
    torch: Any = sys.modules["torch"]
    with torch.inference_mode(False):
        mixed = torch.arange(1, count + 1, device=device) * 0x9E3779B1 % 2**31
        return ((mixed ^ mixed >> 15) * 0x2C1B3C6D % 2**31 | 1).to(torch.int32)


def _sample_of(weights: Sequence[Any]) -> str:
    """Take evenly spread values, by which two runs that are not bit for bit can be compared."""
    floats = [each for each in weights if each.is_floating_point()]
    stride = sum(each.numel() for each in floats) // _SAMPLED_WEIGHTS | 1
    picked = [each.reshape(-1)[stride // 2 :: stride].float() for each in floats]
    values = [value for each in picked for value in each.tolist()]
    return base64.b64encode(struct.pack(f"<{len(values)}f", *values)).decode()


def _size_of(tensors: Iterable[Any]) -> int:
    return sum(each.numel() * each.element_size() for each in tensors)
