"""No storage at all, for `--calibrate`: writes vanish, and reads leave the memory as it is."""

from collections.abc import Sequence

from ckptbench.analysis.schema import StorageInfo
from ckptbench.backends.base import Backend, Upload
from ckptbench.errors import StorageError


class NullBackend(Backend):
    max_parts = 2**40

    def describe(self) -> StorageInfo:
        return StorageInfo(durability="none")

    def put(self, key: str, data: memoryview) -> None:
        self.request("put", key, lambda: None, len(data))

    def begin(self, key: str, size_bytes: int | None) -> Upload:
        return _Nowhere(self, key)

    def get(self, key: str, offset: int, into: memoryview) -> None:
        self.request("get", key, lambda: None, len(into))

    def size(self, key: str) -> int:
        return 0

    def listing(self, folder: str) -> dict[str, int]:
        return {}

    def folders(self, folder: str) -> list[str]:
        return []

    def delete(self, keys: Sequence[str]) -> None:
        return

    def classify(self, error: Exception) -> StorageError | None:
        return None


class _Nowhere(Upload):
    def __init__(self, backend: NullBackend, key: str) -> None:
        self._backend, self._key = backend, key

    def put(self, index: int, offset: int, data: memoryview) -> None:
        self._backend.put(self._key, data)

    def finish(self) -> Sequence[str]:
        return ()

    def abort(self) -> None:
        return
