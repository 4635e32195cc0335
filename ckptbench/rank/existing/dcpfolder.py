"""Load a user's DCP checkpoint through DCP. Its pickles are read as bytes, and never run."""

import posixpath
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.filesystem import FileSystem
from torch.distributed.checkpoint.metadata import MetadataIndex
from torch.distributed.checkpoint.planner import LoadItemType

from ckptbench.errors import DataError
from ckptbench.rank.engines.base import parsing
from ckptbench.rank.engines.dcp.storage import StoreReader, checked_metadata
from ckptbench.rank.engines.translation import errors_by_rank
from ckptbench.rank.existing.memory import Memory, Placed
from ckptbench.rank.existing.source import Source
from ckptbench.workloads.dcp_metadata import METADATA
from ckptbench.workloads.pieces import Piece, plain_piece
from ckptbench.workloads.shards import Shard


class DcpFolder:
    def __init__(self, source: Source, folder: str, sizes: Mapping[str, int]) -> None:
        self._source, self._folder, self._sizes = source, folder, sizes
        self._metadata: Any = None

    def forget(self) -> None:
        self._metadata = None

    def pieces(self) -> Iterator[Piece]:
        """List its entries file by file, front to back."""
        metadata = self._read_metadata()
        with parsing(self._key(METADATA)):
            entries = sorted(
                metadata.storage_data.items(), key=lambda e: (e[1].relative_path, e[1].offset)
            )
            chunks = {
                (name, tuple(chunk.offsets)): tuple(chunk.sizes)
                for name, tensor in metadata.state_dict_metadata.items()
                for chunk in getattr(tensor, "chunks", ())
            }
            for index, stored in entries:
                file = self._key(stored.relative_path)
                if index.offset is None:
                    yield plain_piece(file, stored.offset, stored.length)
                    continue
                tensor, start = metadata.state_dict_metadata[index.fqn], tuple(index.offset)
                dtype = str(tensor.properties.dtype).removeprefix("torch.")
                box = Shard(index.fqn, dtype, tuple(tensor.size), start, chunks[index.fqn, start])
                yield Piece(file, "dcp", box, stored.offset)

    def load(self, placed: Sequence[Placed], memory: Memory) -> None:
        root = self._source.root
        reader = _Reader(self._source, self._folder, self._read_metadata())
        if root:
            reader.fs, reader.path = FileSystem(), root / self._folder  # type: ignore[assignment]
        planner = _Planner(placed, memory, self._source)
        try:
            dcp.load({}, storage_reader=reader, planner=planner, no_dist=True)
        except dcp.CheckpointException as failure:
            with parsing(self._key(METADATA)):
                raise next(iter(errors_by_rank(failure).values())) from None

    def _read_metadata(self) -> Any:
        if self._metadata is None:
            key = self._key(METADATA)
            self._metadata = checked_metadata(self._source.read(key, 0, self._sizes[key]))
        return self._metadata

    def _key(self, name: str) -> str:
        return posixpath.join(self._folder, name)


class _Reader(StoreReader):
    def __init__(self, source: Source, folder: str, metadata: Any) -> None:
        super().__init__(source.store, folder or ".")
        self._metadata = metadata


class _Planner(dcp.LoadPlanner):
    """Asks for one box of each stored chunk, so that no chunk is read twice."""

    def __init__(self, placed: Sequence[Placed], memory: Memory, source: Source) -> None:
        self._placed, self._memory, self._meter = placed, memory, source.store.meter

    def set_up_planner(self, *_: Any, **__: Any) -> None:
        return

    def create_local_plan(self) -> dcp.LoadPlan:
        return dcp.LoadPlan([_item(number, each) for number, each in enumerate(self._placed)])

    def create_global_plan(self, global_plan: list[dcp.LoadPlan]) -> list[dcp.LoadPlan]:
        return global_plan

    def finish_plan(self, central_plan: dcp.LoadPlan) -> dcp.LoadPlan:
        return central_plan

    def load_bytes(self, read_item: dcp.ReadItem, value: Any) -> None:
        raise DataError(f"{METADATA} has a pickle where a tensor was saved")

    def resolve_tensor(self, read_item: dcp.ReadItem) -> torch.Tensor:
        return self._memory.tensor(self._placed[read_item.dest_index.index or 0])

    def commit_tensor(self, read_item: dcp.ReadItem, tensor: torch.Tensor) -> None:
        self._meter.tick()


def _item(number: int, placed: Placed) -> dcp.ReadItem:
    stored, box = placed.piece.box, placed.box
    return dcp.ReadItem(
        type=LoadItemType.TENSOR,
        dest_index=MetadataIndex(box.name, box.start, number),
        dest_offsets=torch.Size([0] * len(box.size)),
        storage_index=MetadataIndex(box.name, stored.start),
        storage_offsets=torch.Size(each.start for each in placed.within),
        lengths=torch.Size(box.size),
    )
