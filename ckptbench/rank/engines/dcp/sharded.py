"""What the engines with DCP's format share: names for shards, their files, and DCP's errors."""

import gc
import re
from contextlib import AbstractContextManager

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
from ckptbench.rank.engines.translation import errors_by_rank, translating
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
        stored = (self.role.as_stored(shard) for shard, _ in self.layout.placed_shards())
        own = {shard.name: shard for shard in stored}
        self._sources = {name: set() for name in own}
        others = set()
        with parsing(METADATA):
            for index, place in metadata.storage_data.items():
                if index.offset is None:
                    others.add(place.relative_path)
                elif shard := own.get(index.fqn):
                    chunks = metadata.state_dict_metadata[index.fqn].chunks
                    hinted = chunks[index.index or 0 :][:1]
                    chunk = next(
                        each for each in (*hinted, *chunks) if each.offsets == index.offset
                    )
                    box = Shard(
                        "", shard.dtype, shard.shape, tuple(chunk.offsets), tuple(chunk.sizes)
                    )
                    if shard.overlap(box):
                        self._sources[index.fqn].add(place.relative_path)
        return [METADATA, *sorted(others.union(*self._sources.values()))]

    def source_of(self, file: FileImage, shard: Shard) -> str:
        return " or ".join(sorted(self._sources[self.role.as_stored(shard).name])) or METADATA


def our_errors(*, loading: bool = False) -> AbstractContextManager[None]:
    """Translate the errors of DCP, of its writer process and of its collectives into ours."""
    return translating(BaseException, lambda error: _dcp_failure(error, loading=loading))


def _dcp_failure(error: BaseException, *, loading: bool) -> BaseException | None:
    if isinstance(error, CheckpointException):
        return _shared_failure(error, loading=loading)
    if isinstance(error, RuntimeError):
        return _writer_failure(error) or lost_peer(error)
    if isinstance(error, EOFError | ConnectionError):
        return writer_died()
    return None


def _shared_failure(failure: CheckpointException, *, loading: bool) -> BaseException:
    """Translate what DCP raises on all ranks, so that only a rank that met the error reports it."""
    errors = errors_by_rank(failure)
    own = errors.get(dist.get_rank())
    first = own or next(iter(errors.values()), None)
    if of_gpu := gpu_failure(first):
        return of_gpu if own else PeerLostError("another rank's GPU failed")
    if loading:
        if isinstance(first, UsageError | RankError):
            return own or PeerLostError(f"another rank failed: {first}")
        if isinstance(first, DataError | MissingError):
            return DataError(str(first))
        if not isinstance(first, CkptbenchError):
            return DataError(f"{METADATA} does not fit the saved tensors: {first}")
    if own is None:
        return PeerLostError(f"another rank failed to save: {first}")
    return _save_failure(own)


def _save_failure(error: BaseException) -> BaseException:
    if isinstance(error, CkptbenchError):
        return error
    if of_writer := _writer_failure(error):
        return of_writer
    if cause := _os_error(error):
        return StorageError(f"cannot write the checkpoint: {cause.strerror or cause}")
    if re.search("worker failure|inline_container", str(error), re.I):
        # Megatron passes on only torch's words, and those hide the system's error.
        return StorageError(f"a writer failed; is the target full? {error}")
    return error


def _writer_failure(error: BaseException) -> CkptbenchError | None:
    if "background process is dead" in str(error) or isinstance(error, EOFError):
        told = re.search(r"Exit code: (-?\d+)", str(error))
        return writer_died(int(told[1]) if told else None)
    return host_failure(error) if "shared memory" in str(error) else None


def _os_error(error: BaseException | None) -> OSError | None:
    while error is not None and not isinstance(error, OSError):
        error = error.__cause__ or error.__context__
    return error
