"""The files of `torch.save`: a zip archive, or before torch 1.6 a row of pickles and storages."""

import io
import math
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

from ckptbench.integrity import zips
from ckptbench.integrity.parts import (
    MOST_HEADER_BYTES,
    Damage,
    Data,
    Part,
    Read,
    Tensor,
    Unknown,
    cut_off,
)
from ckptbench.integrity.ranged import BLOCK_BYTES
from ckptbench.units import format_size
from ckptbench.workloads.dtypes import DTYPES
from ckptbench.workloads.pickles import Inert, Reference, outline

LEGACY = re.compile(
    rb"\x80[\x02-\x05](\x95.{8})?\x8a\x0a"
    + re.escape(0x1950A86A20F9469CFC6C.to_bytes(10, "little")),
    re.S,
)
"""How the older format begins. `torch.save` still writes it with its zip format turned off."""

_COUNT_BYTES, _MOST_NAME_CHARACTERS = 8, 200
_STORAGES = {
    **dict.fromkeys(("Untyped", "Byte", "Char", "Bool", "QUInt8", "QInt8"), "uint8"),
    **dict.fromkeys(("Int", "QInt32"), "int32"),
    "Short": "int16",
    "Long": "int64",
    "Half": "float16",
    "BFloat16": "bfloat16",
    "Float": "float32",
    "Double": "float64",
    "ComplexFloat": "complex64",
}


class _View(NamedTuple):
    """A tensor, with its place in its storage."""

    name: str
    dtype: str
    first: int
    shape: tuple[int, ...]


def archive_parts(archive: zips.Archive) -> list[Part]:
    """List an archive's entries, with the tensors that its pickle puts in each."""
    references: list[Reference] = []
    views = _views_in(pickled_in(archive, references))
    names = {entry.name for entry in archive.entries}
    for key in _sizes_of(references):
        if f"data/{key}" not in names and "constants.pkl" not in names:
            raise Damage("structure", f"lacks the storage data/{key} that its pickle names")
    parts: list[Part] = []
    for entry in archive.entries:
        own = views.get(entry.name.removeprefix("data/"), ())
        label = own[0].name if own and own[0].name else entry.name
        parts.append(archive.part(entry, label, partial(_tensors, own)))
    return parts


def tensor_parts(archive: zips.Archive, tensor: Tensor) -> list[Part]:
    """List the entries of an archive that holds one known tensor, as each of DCP's items does."""

    def whole(offset: int, size_bytes: int) -> tuple[Tensor, ...]:
        fits = size_bytes == tensor.size_bytes
        return (tensor._replace(offset=offset),) if fits else ()

    return [
        archive.part(entry, tensor.name, whole if entry.name == "data/0" else None)
        for entry in archive.entries
    ]


def pickled_in(archive: zips.Archive, references: list[Reference] | None = None) -> Any:
    """Give the outline of an archive's pickle, or `None` if it has none that can be followed."""
    entry = archive.named("data.pkl")
    if not (data := entry and archive.content(entry)):
        return None
    try:
        return outline(io.BytesIO(data), references)
    except Exception:
        return None


def legacy_parts(read: Read, size_bytes: int) -> list[Part]:
    """Five pickles come first, and then each storage with its length."""
    references: list[Reference] = []
    for head_bytes in sorted({min(most, size_bytes) for most in (BLOCK_BYTES, MOST_HEADER_BYTES)}):
        file = io.BytesIO(read(0, head_bytes))
        try:
            *_, state, keys = [outline(file, references) for _ in range(5)]
            sizes, views = _sizes_of(references), _views_in(state)
            storages = [(sizes[key], views.get(key, ())) for key in keys]
            break
        except Exception:
            if file.tell() < head_bytes:
                return [Unknown(0, size_bytes)]
    else:
        if size_bytes > MOST_HEADER_BYTES:
            return [Unknown(0, size_bytes)]
        raise Damage("cut-off", f"is cut off after {format_size(size_bytes)}, within its pickle")
    parts: list[Part] = [Data(0, end := file.tell(), "its pickle")]
    for storage_bytes, own in storages:
        offset = end + _COUNT_BYTES
        parts.append(Data(offset, storage_bytes, "", None, _tensors(own, offset, storage_bytes)))
        end = offset + storage_bytes
    if end > size_bytes:
        raise cut_off(size_bytes, end)
    return parts


def _sizes_of(references: Sequence[Reference]) -> dict[str, int]:
    """Give the bytes of each storage by its key."""
    sizes = {}
    for reference in references:
        match reference.arguments:
            case ("storage", kind, str(key), _, int(count), *_) if dtype := _dtype_of(kind):
                sizes[key] = max(count, 0) * DTYPES[dtype].size_bytes
    return sizes


def _dtype_of(kind: Any) -> str | None:
    name = getattr(kind, "kind", "")
    return name if name in DTYPES else _STORAGES.get(name.removesuffix("Storage"))


def _views_in(state: Any) -> dict[str, list[_View]]:
    views = defaultdict(list)
    for name, value in _walk(state):
        match value.arguments:
            case (Reference(arguments=(_, kind, str(key), *_)), int(first), shape, strides, *more):
                # `_rebuild_tensor_v3` has an untyped storage, and the type as its own argument.
                dtype = _dtype_of(more[2] if value.kind.endswith("_v3") and more[2:] else kind)
                if dtype and first >= 0 and _is_dense(shape, strides):
                    views[key].append(_View(name, dtype, first, tuple(shape)))
    return views


def _walk(state: Any) -> Iterator[tuple[str, Inert]]:
    """Yield each object once, after the keys that lead to it."""
    waiting: list[tuple[str, Any]] = [("", state)]
    seen = set()
    while waiting:
        name, value = waiting.pop()
        if id(value) in seen or not isinstance(value, dict | list | tuple):
            continue
        seen.add(id(value))
        if isinstance(value, Inert):
            yield name, value
            waiting += ((name, each) for each in (*value.arguments, value.state))
        for key, each in value.items() if isinstance(value, dict) else enumerate(value):
            if isinstance(each, dict | list | tuple):
                word = (
                    key if isinstance(key, str) or (type(key) is int and abs(key) < 2**64) else "?"
                )
                waiting.append((f"{name}.{word}".lstrip(".")[:_MOST_NAME_CHARACTERS], each))


def _is_dense(shape: Any, strides: Any) -> bool:
    """Tell whether a tensor fills one range of its storage, in any order of its dimensions."""
    if not (isinstance(shape, tuple) and isinstance(strides, tuple) and len(shape) == len(strides)):
        return False
    if len(shape) > 64 or not all(type(n) is int and 0 <= n < 2**63 for n in (*shape, *strides)):
        return False
    span = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    return bool(span == math.prod(shape))


def _tensors(views: Sequence[_View], offset: int, size_bytes: int) -> tuple[Tensor, ...]:
    """Place a storage's tensors. What none of them covers may hold any bytes."""
    tensors: dict[tuple[int, int], Tensor] = {}
    for name, dtype, first, shape in views:
        item_bytes = DTYPES[dtype].size_bytes
        start, own_bytes = first * item_bytes, math.prod(shape) * item_bytes
        if start + own_bytes <= size_bytes:
            tensors[start, own_bytes] = Tensor(offset + start, own_bytes, name, dtype, shape)
    return tuple(tensors.values())
