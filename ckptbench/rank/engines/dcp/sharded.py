"""What the engines with DCP's format share: names for shards, their files, and DCP's errors."""

import gc
import re
from collections.abc import Iterator
from contextlib import contextmanager

import torch.distributed as dist
from torch.distributed.checkpoint import CheckpointException

from ckptbench.errors import (
    CkptbenchError,
    DataError,
    MissingError,
    PeerLostError,
    RankError,
    StorageError,
    UsageError,
    gpu_failure,
    host_failure,
    lost_peer,
)
from ckptbench.rank.engines.base import Engine, Role, StepFolder, parsing
from ckptbench.rank.engines.dcp.storage import StoreReader
from ckptbench.rank.state.state import State
from ckptbench.transfer.remotemeter import writer_died
from ckptbench.workloads.dcp_metadata import METADATA
from ckptbench.workloads.image import FileImage
from ckptbench.workloads.shards import Shard


class ShardedEngine(Engine):
    _sources: dict[str, set[str]]

    def __init__(self, role: Role) -> None:
        super().__init__(role)
        if gc.get_freeze_count():
            # DCP makes so many objects that full collections are a tenth of a user's load.
            gc.unfreeze()
            gc.collect()

    def prepare_read(self, state: State, folder: StepFolder) -> list[str]:
        metadata = StoreReader(folder.store, folder.key).read_metadata()
        own = {s.name: s for s in (self.role.as_stored(s) for s, _ in self.layout.placed_shards())}
        self._sources = {name: set() for name in own}
        others = set()
        with parsing(METADATA):
            for index, place in metadata.storage_data.items():
                if index.offset is None:
                    others.add(place.relative_path)
                elif shard := own.get(index.fqn):
                    chunks = metadata.state_dict_metadata[index.fqn].chunks
                    hinted = chunks[index.index or 0 :][:1]
                    chunk = next(c for c in (*hinted, *chunks) if c.offsets == index.offset)
                    box = Shard(
                        "", shard.dtype, shard.shape, tuple(chunk.offsets), tuple(chunk.sizes)
                    )
                    if shard.overlap(box):
                        self._sources[index.fqn].add(place.relative_path)
        return [METADATA, *sorted(others.union(*self._sources.values()))]

    def source_of(self, file: FileImage, shard: Shard) -> str:
        return " or ".join(sorted(self._sources[self.role.as_stored(shard).name])) or METADATA


@contextmanager
def our_errors(*, loading: bool = False) -> Iterator[None]:
    """Translate DCP's errors. It raises each on all ranks, and only the one that met it reports."""
    try:
        yield
    except CheckpointException as failure:
        errors = {rank: error for rank, (error, _) in failure.failures.items()}
        own = errors.get(dist.get_rank())
        first = own or next(iter(errors.values()), None)
        if of_gpu := gpu_failure(first):
            raise (of_gpu if own else PeerLostError("another rank's GPU failed")) from failure
        if loading and isinstance(first, UsageError | RankError):
            raise (first if own else PeerLostError(f"another rank failed: {first}")) from failure
        if loading and isinstance(first, DataError | MissingError):
            raise DataError(str(first)) from failure
        if loading and not isinstance(first, CkptbenchError):
            raise DataError(f"{METADATA} does not fit the saved tensors: {first}") from failure
        if isinstance(own, CkptbenchError):
            raise own from failure
        if own and (lack := _writer_failure(own)):
            raise lack from failure
        if cause := _os_error(own):
            raise StorageError(
                f"cannot write the checkpoint: {cause.strerror or cause}"
            ) from failure
        if re.search("worker failure|inline_container", str(own), re.I):
            # Megatron passes on only torch's words, and those hide the system's error.
            raise StorageError(f"a writer failed; is the target full? {own}") from failure
        raise own or PeerLostError(f"another rank failed to save: {first}") from failure
    except RuntimeError as error:
        raise _writer_failure(error) or lost_peer(error) or error from error
    except (EOFError, ConnectionError) as error:
        raise writer_died() from error


def _writer_failure(error: BaseException) -> CkptbenchError | None:
    if "background process is dead" in str(error) or isinstance(error, EOFError):
        told = re.search(r"Exit code: (-?\d+)", str(error))
        return writer_died(int(told[1]) if told else None)
    return host_failure(error) if "shared memory" in str(error) else None


def _os_error(error: BaseException | None) -> OSError | None:
    while error is not None and not isinstance(error, OSError):
        error = error.__cause__ or error.__context__
    return error
