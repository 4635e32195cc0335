"""What is to be checked of one file, and what that showed. Both can travel between hosts."""

from msgspec import Struct

from ckptbench.analysis.schema import FlawKind
from ckptbench.planning.targets import Target
from ckptbench.specs.storesettings import TransferSettings


class Item(Struct, array_like=True):
    """A range of a file that an index names, as DCP's `.metadata` does."""

    offset: int
    size_bytes: int
    name: str
    dtype: str | None = None
    """It is set for a tensor."""
    shape: tuple[int, ...] = ()
    is_transformed: bool = False
    """It is compressed or encrypted."""


class FileOrder(Struct, kw_only=True, omit_defaults=True):
    name: str
    size_bytes: int
    items: list[Item] | None = None
    """With none, the file's own format tells what it holds."""
    tensor_names: list[str] = []
    """Those that an index says it holds."""
    has_random_values: bool = False
    """ckptbench's own data may look like NaN."""


class FileReport(Struct, kw_only=True, omit_defaults=True):
    name: str
    kind: FlawKind | None = None
    damage: str = ""
    lacks_checksum: bool = False
    unknown_bytes: int | None = None
    """It is set if any part of the file has a format that is not known."""


class ScanOrder(Struct, kw_only=True):
    location: Target
    settings: TransferSettings
    is_quick: bool
    files_by_rank: list[list[FileOrder]]
