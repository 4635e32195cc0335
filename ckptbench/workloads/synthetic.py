"""Synthetic workloads: groups of equal files, with one tensor in each."""

from typing import Annotated

from msgspec import Meta, Struct, structs

from ckptbench.errors import UsageError
from ckptbench.names import composed, is_name
from ckptbench.options.values import SIZE
from ckptbench.units import exact_size, format_size
from ckptbench.workloads.dtypes import DTYPES, dtype_name
from ckptbench.workloads.shards import MAX_FILES_PER_RANK, FilePlan, Shard, Work
from ckptbench.workloads.tables import read_table

_LONGEST_NAME = 64


class FileGroup(Struct, frozen=True):
    name: str
    count: int
    size_bytes: int
    dtype: str


class SyntheticWork(Work, frozen=True, kw_only=True, tag="synthetic"):
    groups: tuple[FileGroup, ...]

    def files_of(self, rank: int) -> list[FilePlan]:
        return [_file(group, index, rank) for group in self.groups for index in range(group.count)]

    def kinds_of_file(self, rank: int) -> list[tuple[FilePlan, int]]:
        return [(_file(group, group.count - 1, rank), group.count) for group in self.groups]

    def payload_bytes(self) -> int:
        return self.ranks * sum(group.count * group.size_bytes for group in self.groups)

    def names(self) -> list[str]:
        return [group.name for group in self.groups]

    def file_count(self) -> int:
        return self.ranks * sum(group.count for group in self.groups)


def _file(group: FileGroup, index: int, rank: int) -> FilePlan:
    shape = (group.size_bytes // DTYPES[group.dtype].size_bytes,)
    shard = Shard.whole(f"rank{rank}.{group.name}.{index}", group.dtype, shape)
    return FilePlan(f"rank-{rank:05}/{group.name}-{index:05}", rank, (shard,))


def parse_groups(tables: object) -> tuple[FileGroup, ...]:
    """Read the `[[files]]` tables of a workload file."""
    if not isinstance(tables, list) or not tables:
        raise UsageError("it needs at least one [[files]] table, with a size")
    groups = []
    for number, table in enumerate(tables, start=1):
        try:
            groups.append(_parse_group(table, number))
        except UsageError as error:
            raise UsageError(f"[[files]] number {number}: {error}") from None
    if len({group.name.casefold() for group in groups}) < len(groups):
        raise UsageError("two [[files]] tables have the same name")
    if sum(group.count for group in groups) > MAX_FILES_PER_RANK:
        raise UsageError(f"it is past the limit of {MAX_FILES_PER_RANK:,} files for each rank")
    return tuple(groups)


class _GroupTable(Struct):
    size: str | int | float
    name: str | int | float | None = None
    count: Annotated[int, Meta(ge=1, le=MAX_FILES_PER_RANK)] = 1
    dtype: str = "float32"


def _parse_group(table: object, number: int) -> FileGroup:
    given = read_table(table, _GroupTable)
    name = f"group{number}" if given.name is None else str(given.name).strip()
    if not is_name(name) or len(composed(name)) > _LONGEST_NAME:
        raise UsageError(f"the name '{name}' must be up to 64 letters, digits, spaces, . _ or -")
    size_bytes, dtype = SIZE.parse(str(given.size)), dtype_name(given.dtype)
    if size_bytes % DTYPES[dtype].size_bytes:
        raise UsageError(f"{exact_size(size_bytes)} is no whole number of {dtype} elements")
    return FileGroup(name, given.count, size_bytes, dtype)


def resize(groups: tuple[FileGroup, ...], payload_bytes: int) -> tuple[FileGroup, ...]:
    """Reach a payload, to within one element, by changing only the largest files."""
    largest = max(group.size_bytes for group in groups)
    fixed = sum(group.count * group.size_bytes for group in groups if group.size_bytes < largest)
    resized = [group for group in groups if group.size_bytes == largest]
    count = sum(group.count for group in resized)
    item = max(DTYPES[group.dtype].size_bytes for group in resized)
    each, spare = divmod((payload_bytes - fixed) // item, count)
    if each < 1:
        raise UsageError(
            f"--size-per-rank {exact_size(payload_bytes)} is too small: only the largest files are "
            f"resized, so this workload needs more than {format_size(fixed + count * item)}. "
            "Try --workload gb, which is one file"
        )
    result = []
    for group in groups:
        if group.size_bytes < largest:
            result.append(group)
            continue
        longer = min(spare, group.count)
        spare -= longer
        result.append(structs.replace(group, count=group.count - longer, size_bytes=each * item))
        if longer:
            result.append(FileGroup(f"{group.name}+", longer, (each + 1) * item, group.dtype))
    return tuple(group for group in result if group.count)
