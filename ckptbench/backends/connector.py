"""AWS's S3 connector for PyTorch. It moves the payload, and boto3 lists and deletes."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import IO, Any

from s3torchconnector import S3ClientConfig, S3Exception, S3Writer
from s3torchconnector._s3client import S3Client

from ckptbench.backends.base import Upload, too_short
from ckptbench.backends.handover import HandedOver
from ckptbench.backends.meter import Meter
from ckptbench.backends.s3 import S3Backend
from ckptbench.errors import MissingError, RejectedError, StorageError, UnreachableError
from ckptbench.parts.stores import GBPS_PER_CONNECTION
from ckptbench.planning.config import Config
from ckptbench.planning.targets import Target
from ckptbench.units import MIB


class ConnectorBackend(S3Backend):
    ordered_parts = True

    def __init__(self, target: Target, config: Config, meter: Meter) -> None:
        super().__init__(target, config, meter)
        self.share_access()  # It takes credentials from nowhere else.
        style = target.options.get("addressing_style", "path" * (not self.is_on_aws))
        self.connector = _MeteredClient(
            self.bucket_region(),
            endpoint=None if self.is_on_aws else self._client.meta.endpoint_url,
            s3client_config=S3ClientConfig(
                throughput_target_gbps=config.concurrency * GBPS_PER_CONNECTION,
                part_size=config.part_size_bytes or 8 * MIB,
                force_path_style=style.lower() == "path",
                profile=target.options.get("profile"),
            ),
        )
        self.connector.backend = self
        self.errors: list[Exception] = []
        """Those of its streams, which torch and DCP may swallow."""
        self.unfinished: set[_Sending] = set()

    def put(self, key: str, data: memoryview) -> None:
        upload = self.begin(key, len(data))
        upload.put(0, 0, data)
        upload.finish()

    def publish(self, key: str, data: memoryview) -> None:
        """The manifest is ours, and the connector would spend three requests on it."""
        super().put(key, data)

    def begin(self, key: str, size_bytes: int | None) -> Upload:
        return _Sending(self, key)

    def get(self, key: str, offset: int, into: memoryview) -> None:
        done = 0
        for chunk in self.chunks(key, offset, offset + len(into)):
            into[done : done + len(chunk)] = chunk
            done += len(chunk)
        if done < len(into):
            with HandedOver(self, "get", key).translating():
                raise too_short(offset + len(into))

    def chunks(self, key: str, start: int | None, end: int | None) -> Iterator[bytes]:
        transfer = HandedOver(self, "get", key)
        try:
            with transfer.translating():
                stream = self.connector._client.get_object(*self.place_of(key), start, end)
                for chunk in stream:
                    transfer.advance(len(chunk))
                    yield chunk
        finally:
            transfer.end()

    def place_of(self, key: str) -> tuple[str, str]:
        return self._common["Bucket"], self._prefix + key

    def key_at(self, path: str) -> str:
        return path.removeprefix(self._prefix)

    def connect(self) -> None:
        super().connect()
        with suppress(S3Exception):
            self.connector.head_object(*self.place_of(f"{id(object()):x}.connect"))

    @contextmanager
    def own_stream(self, key: str, mode: str) -> Iterator[IO[bytes]]:
        """Open what `S3Checkpoint.writer` or `S3Checkpoint.reader` gives a training job."""
        opening = self.connector.put_object if "w" in mode else self.connector.get_object
        with self.first_error_wins(), opening(*self.place_of(key)) as stream:
            yield stream

    @contextmanager
    def first_error_wins(self) -> Iterator[None]:
        """Raise the first error of any stream, and abort what a failure has left unfinished."""
        self.errors.clear()
        try:
            yield
            if self.errors:
                raise self.errors[0]
        except Exception as error:
            cause = self.errors[0] if self.errors else self.classify(error) or error
            for upload in () if isinstance(cause, UnreachableError) else list(self.unfinished):
                with suppress(StorageError):
                    upload.abort()
            raise cause from None

    def classify(self, error: Exception) -> StorageError | None:
        """It has retried already, and tells the cause only in its text."""
        if not isinstance(error, S3Exception):
            return super().classify(error)
        text = " ".join(str(error).split())[:400]
        if re.search("not found|key does not exist|InvalidRange|status: 416", text):
            return MissingError("not found, or it ends too early")
        if re.search("Forbidden|credentials|Token", text):
            return RejectedError(f"the store refused the credentials ({text})")
        if "REQUEST_HAS_COMPLETED" in text:
            return StorageError(
                "an earlier part failed, and the connector keeps no cause; --client boto3 names "
                "it, such as refused credentials"
            )
        if re.search("AWS_IO_(SOCKET|DNS)", text):
            return UnreachableError(f"the store is down, or out of reach: {text}")
        return StorageError(text)


class _MeteredClient(S3Client):  # type: ignore[misc]
    """The connector's own streams all pass through these two calls."""

    backend: ConnectorBackend

    def put_object(self, bucket: str, key: str, storage_class: str | None = None) -> Any:
        return S3Writer(_Sending(self.backend, self.backend.key_at(key), announces=True))

    def _get_object_stream(
        self, bucket: str, key: str, start: int | None = None, end: int | None = None
    ) -> Iterator[bytes]:
        backend, key = self.backend, self.backend.key_at(key)
        try:
            for chunk in backend.chunks(key, start, end):
                if backend.meter.before_transfer:
                    backend.meter.before_transfer(key, False, len(chunk))
                yield chunk
        except StorageError as error:
            backend.errors.append(error)
            raise


class _Sending(Upload):
    """One upload, in our protocol and in that of the stream below the connector's writer."""

    def __init__(self, backend: ConnectorBackend, key: str, *, announces: bool = False) -> None:
        self._backend, self._key, self._announces = backend, key, announces
        self._transfer = HandedOver(backend, "put", key)
        self._failed = False
        storage_class = backend.target.options.get("storage_class")
        with self._noting_errors():
            client = backend.connector._client
            self._stream = client.put_object(*backend.place_of(key), storage_class)
        backend.unfinished.add(self)

    def write(self, data: bytes) -> None:
        try:  # DCP makes many tiny writes, so this path must be cheap.
            if self._announces and self._backend.meter.before_transfer:
                self._backend.meter.before_transfer(self._key, True, len(data))
            self._stream.write(data)
        except Exception:
            with self._noting_errors():
                raise
        self._transfer.advance(len(data))

    def close(self) -> None:
        """A writer also calls this when it is collected, which must not complete half a file."""
        if not self._failed:
            with self._noting_errors():
                self._stream.close()
            self._backend.unfinished.discard(self)
            self._transfer.end()

    def put(self, index: int, offset: int, data: memoryview) -> None:
        self.write(bytes(data))

    def finish(self) -> Sequence[str]:
        self.close()
        return ()

    def abort(self) -> None:
        self._failed = True
        self._backend.unfinished.discard(self)
        self._transfer.end(done=False)
        vars(self).pop("_stream", None)
        self._backend.abort_upload_of(self._key)

    @contextmanager
    def _noting_errors(self) -> Iterator[None]:
        try:
            with self._transfer.translating():
                yield
        except Exception as error:
            self._failed = True
            self._backend.errors.append(error)
            raise
