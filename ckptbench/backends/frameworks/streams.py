"""fsspec's own file objects, with their requests timed and their errors kept.

A backend with these still lists, commits and deletes through its usual client.
"""

import copy
from abc import abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cached_property, partial
from typing import IO, Any

import fsspec

from ckptbench.backends.activity import watching
from ckptbench.backends.base import Backend
from ckptbench.backends.fsspec import translated
from ckptbench.backends.http.fsspec_ranges import add_range_check
from ckptbench.errors import StorageError


class FsspecStreams(Backend):
    protocol: str

    @abstractmethod
    def fsspec_options(self) -> dict[str, Any]:
        """Give what reaches the store, and what the user has chosen. All else is its default."""

    @cached_property
    def _file_system(self) -> Any:
        file_system = fsspec.filesystem(self.protocol, **self.fsspec_options())
        add_range_check(file_system)
        return file_system

    def _path(self, key: str) -> str:
        return self.target.child(key).place.partition("://")[2]

    def connect(self) -> None:
        super().connect()
        with suppress(Exception):  # The first save names what is wrong.
            self._file_system.exists(self._path("connect"))

    def share_access(self) -> None:
        super().share_access()
        fsspec.config.conf.setdefault(self.protocol, {}).update(self.fsspec_options())

    def classify(self, error: Exception) -> StorageError | None:
        of_the_client = super().classify(error)  # type: ignore[safe-super]
        return of_the_client or translated(error, is_object_store=True)

    @contextmanager
    def own_stream(self, key: str, mode: str) -> Iterator[IO[bytes]]:
        requests = _Requests(self, key)
        self._file_system.invalidate_cache()
        file = requests.make("open", partial(self._file_system.open, self._path(key), mode))
        if "r" in mode:
            file.cache.fetcher = partial(requests.fetch, file.cache.fetcher)
        else:
            file._initiate_upload = partial(requests.make, "begin", file._initiate_upload)
            file._upload_chunk = partial(requests.send, file, file._upload_chunk)
        try:
            with watching(self, key.rpartition("/")[0]):
                yield file
                file.close()
        except BaseException as error:
            if "w" in mode:
                with suppress(Exception):
                    file.discard()
            file.closed = True  # Or its finaliser would commit what it has.
            if not (requests.error and isinstance(error, Exception)):
                raise
        if requests.error:  # torch's C++ code swallows a stream's error, or raises another.
            raise requests.error


class _Requests:
    def __init__(self, backend: Backend, key: str) -> None:
        self._backend, self._key = backend, key
        # A chunk that was sent in part cannot be sent again.
        self._once = copy.copy(backend)
        self._once.attempts = 1
        self.error: Exception | None = None

    def make(self, op: str, call: Callable[[], Any], size_bytes: int = 0) -> Any:
        backend = self._once if op == "put" else self._backend
        try:
            if size_bytes and backend.meter.before_transfer:
                backend.meter.before_transfer(self._key, op == "put", size_bytes)
            return backend.request(op, self._key, call, size_bytes)
        except Exception as error:
            self.error = self.error or error
            raise

    def fetch(self, fetcher: Callable[[int, int], bytes], start: int, end: int) -> bytes:
        data: bytes = self.make("get", partial(fetcher, start, end), max(end - start, 0))
        return data

    def send(self, file: Any, upload_chunk: Callable[..., Any], final: bool = False) -> Any:
        return self.make("put", partial(upload_chunk, final=final), file.buffer.tell())
