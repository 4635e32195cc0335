"""The parts of a file that has no header, and whose items an index lists."""

import math
from collections.abc import Iterator
from functools import partial

from ckptbench.integrity import formats, torchfiles, zips
from ckptbench.integrity.orders import FileOrder, Item
from ckptbench.integrity.parts import Damage, Data, Packed, Part, Read, Tensor, Unknown, cut_off
from ckptbench.integrity.ranged import with_cached_ends
from ckptbench.workloads.dtypes import DTYPES


def parts_of(order: FileOrder, read: Read, *, is_quick: bool) -> list[Part]:
    """Check the structure of any file, and list its parts."""
    if order.items is None:
        parts = formats.file_parts(order.name, order.size_bytes, read, is_quick=is_quick)
        _check_names(order, parts)
        return parts
    needed_bytes = max((item.offset + item.size_bytes for item in order.items), default=0)
    if needed_bytes and not order.size_bytes:
        raise Damage("empty", "is empty")
    if needed_bytes > order.size_bytes:
        raise cut_off(order.size_bytes, needed_bytes)
    return [] if is_quick else [_part_of(item) for item in order.items if item.size_bytes]


def _check_names(order: FileOrder, parts: list[Part]) -> None:
    held = {part.name for part in parts if isinstance(part, Data)}
    if held and "" not in held and (lacking := [n for n in order.tensor_names if n not in held]):
        raise Damage("structure", f"lacks the tensor {lacking[0]}, which its index names")


def _part_of(item: Item) -> Part:
    tensor = _tensor_of(item)
    if item.is_transformed:
        return Unknown(item.offset, item.size_bytes)
    if tensor and tensor.size_bytes == item.size_bytes:
        return Data(item.offset, item.size_bytes, item.name, None, (tensor,))
    return Packed(item.offset, item.size_bytes, partial(_unpack, item, tensor))


def _tensor_of(item: Item) -> Tensor | None:
    if item.dtype not in DTYPES:
        return None
    size_bytes = math.prod(item.shape) * DTYPES[item.dtype].size_bytes
    return Tensor(item.offset, size_bytes, item.name, item.dtype, item.shape)


def _unpack(item: Item, tensor: Tensor | None, read: Read) -> Iterator[Part]:
    """An item is usually the output of `torch.save`, but a job may store any bytes."""
    read = with_cached_ends(read, item.size_bytes, item.offset)
    try:
        if read(item.offset, min(len(zips.MAGIC), item.size_bytes)) != zips.MAGIC:
            formats.check_lost_start(read, item.size_bytes, item.offset, is_torch=bool(item.dtype))
            yield Unknown(item.offset, item.size_bytes)
            return
        archive = zips.Archive(read, item.size_bytes, item.offset)
    except Damage as damage:
        if damage.kind == "unwritten":
            raise Damage("unwritten", f"has zeros in place of {item.name}") from None
        raise Damage("structure", f"has a damaged zip archive at {item.name}") from None
    if tensor:
        yield from torchfiles.tensor_parts(archive, tensor)
    else:
        yield from (archive.part(entry, item.name) for entry in archive.entries)
