"""The S3 connector's own DCP writer and reader, with errors that are not lost and a safe load."""

from typing import Any

from s3torchconnector.dcp import S3StorageReader, S3StorageWriter
from torch.distributed.checkpoint.planner import LoadItemType, LoadPlan, SavePlan

from ckptbench.backends.s3.connector import ConnectorBackend
from ckptbench.errors import DataError, StorageError
from ckptbench.rank.engines.base import parsing
from ckptbench.rank.engines.dcp import worker
from ckptbench.rank.engines.dcp.storage import SafeLoadPlanner, StoreReader
from ckptbench.transfer.store import OpenStore
from ckptbench.workloads.dcp_metadata import METADATA


def _reach(storage: Any, store: OpenStore) -> ConnectorBackend:
    """Give a writer or reader the store's client. Its own takes no endpoint, so would go to AWS."""
    assert isinstance(store.backend, ConnectorBackend)
    storage.fs._client = store.backend.connector
    return store.backend


class Writer(S3StorageWriter):  # type: ignore[misc]
    def __init__(
        self, store: OpenStore, folder: str, threads: int, *, in_worker: bool = False
    ) -> None:
        super().__init__("", store.backend.target.child(folder).place, thread_count=threads)
        self.fs._client = self._backend = None
        if not in_worker:
            self._backend = _reach(self, store)

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        self._backend = _reach(self, worker.settle(self))

    def write_data(self, plan: SavePlan, planner: Any) -> Any:
        assert self._backend
        with self._backend.first_error_wins():
            written = super().write_data(plan, planner)
            if len(written.wait()) != len(plan.items):
                raise StorageError("one of DCP's writer threads failed")
        return written

    def finish(self, metadata: Any, results: Any) -> None:
        assert self._backend
        with self._backend.first_error_wins():
            super().finish(metadata, results)


class Reader(S3StorageReader):  # type: ignore[misc]
    def __init__(self, store: OpenStore, folder: str) -> None:
        super().__init__("", store.backend.target.child(folder).place)
        self._backend, self._safe = _reach(self, store), StoreReader(store, folder)

    def read_metadata(self, *_: Any, **__: Any) -> Any:
        return self._safe.read_metadata()

    def read_data(self, plan: LoadPlan, planner: Any) -> Any:
        has_pickle = any(item.type == LoadItemType.BYTE_IO for item in plan.items)
        if has_pickle and not isinstance(planner, SafeLoadPlanner):
            raise DataError(f"{METADATA} has a pickle where a tensor was saved")
        names = {self.storage_data[item.storage_index].relative_path for item in plan.items}
        with parsing(" or ".join(sorted(names))), self._backend.first_error_wins():
            return super().read_data(plan, planner)
