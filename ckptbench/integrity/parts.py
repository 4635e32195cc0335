"""A file as a tree of byte ranges, which its format's parser names and the scanner reads."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

from ckptbench.analysis.schema import FlawKind
from ckptbench.errors import DataError
from ckptbench.units import MIB, format_size

Read = Callable[[int, int], bytes]
"""Takes an offset and a size, both within the file."""

MOST_HEADER_BYTES = 128 * MIB
"""No directory, header or pickle that is larger is read into memory."""


class Damage(DataError):
    """Its text goes on from the file's name, as in "is empty"."""

    def __init__(self, kind: FlawKind, text: str) -> None:
        super().__init__(text)
        self.kind: FlawKind = kind


class Tensor(NamedTuple):
    """The values of a contiguous tensor."""

    offset: int
    size_bytes: int
    name: str
    dtype: str
    shape: tuple[int, ...]


class Data(NamedTuple):
    """Bytes to read through."""

    offset: int
    size_bytes: int
    name: str
    crc: int | None = None
    tensors: tuple[Tensor, ...] = ()


class Packed(NamedTuple):
    """Bytes with a header of their own, which must be read to find the data."""

    offset: int
    size_bytes: int
    unpack: Callable[[Read], Iterable["Part"]]


class Parsed(NamedTuple):
    """It stands for bytes that were parsed, such as JSON, and that no checksum covers."""

    offset: int = 0
    size_bytes: int = 0


class Unknown(NamedTuple):
    """It stands for bytes in a format that is not known."""

    offset: int = 0
    size_bytes: int = 0


Part = Data | Packed | Parsed | Unknown


def cut_off(size_bytes: int, needed_bytes: int) -> Damage:
    return Damage("cut-off", f"is cut off after {share_of(size_bytes, needed_bytes)}")


def share_of(size_bytes: int, whole_bytes: int) -> str:
    """Write two sizes as in "18 of 58 MiB", and exactly if they would look the same."""
    part, whole = format_size(size_bytes), format_size(whole_bytes)
    if part == whole:
        return f"{size_bytes:,} of {whole_bytes:,} bytes"
    return f"{part.removesuffix(' ' + whole.split()[-1])} of {whole}"
