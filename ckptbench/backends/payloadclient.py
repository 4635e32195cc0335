"""The base of the clients that move only the payload, and leave all else to the default one."""

from collections.abc import Sequence
from typing import Generic, TypeVar

from ckptbench.analysis.schema import StorageInfo
from ckptbench.backends.base import Backend
from ckptbench.workloads.listing import FileStatus

B = TypeVar("B", bound=Backend)


class PayloadClient(Backend, Generic[B]):
    """The default client finds the endpoint and the credentials, so both reach the same store."""

    option_names = None  # The default client has checked them.

    def __init__(self, default: B) -> None:
        super().__init__(default.target, default.config, default.meter)
        self.default = default
        self.versions, self.delete_batch = default.versions, default.delete_batch
        self.may_list_late = default.may_list_late

    def describe(self) -> StorageInfo:
        return self.default.describe()

    def size(self, key: str) -> int:
        return self.default.size(key)

    def listing(self, folder: str) -> dict[str, int]:
        return self.default.listing(folder)

    def dated_listing(self, folder: str) -> dict[str, FileStatus]:
        return self.default.dated_listing(folder)

    def open_uploads(self, folder: str) -> dict[str, float]:
        return self.default.open_uploads(folder)

    def folders(self, folder: str) -> list[str]:
        return self.default.folders(folder)

    def delete(self, keys: Sequence[str]) -> None:
        self.default.delete(keys)
        self.delete_batch = self.default.delete_batch

    def abort_uploads(self, folder: str) -> int:
        return self.default.abort_uploads(folder)

    def check_endpoints(self, key: str) -> None:
        self.default.check_endpoints(key)

    def share_access(self) -> None:
        self.default.share_access()

    def unmetered(self) -> Backend:
        return self.default.unmetered()
