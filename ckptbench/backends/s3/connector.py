"""AWS's S3 connector for PyTorch. It moves the payload, and boto3 lists and deletes."""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import IO, Any

from s3torchconnector import S3ClientConfig, S3Exception, S3Writer
from s3torchconnector._s3client import S3Client

from ckptbench.backends.base import Upload, too_short
from ckptbench.backends.handover import HandedOver
from ckptbench.backends.http.statuses import code_in, error_for
from ckptbench.backends.meter import Meter
from ckptbench.backends.payloadclient import PayloadClient
from ckptbench.backends.retry import persist
from ckptbench.backends.s3.backend import S3Backend
from ckptbench.backends.s3.credentialpipe import CredentialPipe
from ckptbench.errors import (
    MissingError,
    RejectedError,
    StorageError,
    ThrottledError,
    TransientError,
    UnreachableError,
)
from ckptbench.planning.targets import Target
from ckptbench.redaction import SECRET_VARIABLES
from ckptbench.specs.stores import GBPS_PER_CONNECTION
from ckptbench.specs.storesettings import TransferSettings
from ckptbench.units import MIB

# Its pauses between attempts grow to about ten seconds, and it takes no more attempts than this.
_USUAL_PAUSE_S, _LEAST_ATTEMPTS, _MOST_ATTEMPTS = 10, 10, 64


class ConnectorBackend(PayloadClient[S3Backend]):
    ordered_parts = True

    def __init__(self, target: Target, config: TransferSettings, meter: Meter) -> None:
        super().__init__(S3Backend(target, config, meter))
        self.credentials = CredentialPipe(self.default.session)
        if {"access_key_id", "profile"} & target.options.keys():
            for name in SECRET_VARIABLES:  # The connector would prefer them to the pipe.
                os.environ.pop(name, None)
        attempts = _LEAST_ATTEMPTS + int(config.hang_timeout_s / _USUAL_PAUSE_S)
        self.connector = _MeteredClient(
            self.default.bucket_region(),
            endpoint=None if self.default.is_on_aws else self.default.endpoint_url,
            s3client_config=S3ClientConfig(
                throughput_target_gbps=config.concurrency * GBPS_PER_CONNECTION,
                part_size=config.part_size_bytes or 8 * MIB,
                force_path_style=not self.default.wants_virtual_hosts,
                max_attempts=min(attempts, _MOST_ATTEMPTS),
            ),
        )
        self.connector.backend = self
        self.errors: list[Exception] = []
        """Those of its streams, which torch and DCP may swallow."""
        self.unfinished: set[_Sending] = set()

    def put(self, key: str, data: memoryview) -> None:
        def send() -> None:
            upload = self.begin(key, len(data))
            try:
                upload.put(0, 0, data)
                upload.finish()
            except TransientError:
                upload.abort()
                raise

        persist(self, "put", key, send)

    def publish(self, key: str, data: memoryview) -> None:
        """The manifest is ours, and the connector would spend three requests on it."""
        self.default.put(key, data)

    def begin(self, key: str, size_bytes: int | None) -> Upload:
        return _Sending(self, key)

    def get(self, key: str, offset: int, into: memoryview) -> None:
        persist(self, "get", key, lambda: self._receive(key, offset, into))

    def _receive(self, key: str, offset: int, into: memoryview) -> None:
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
        return self.default.bucket, self.default.prefix + key

    def key_at(self, path: str) -> str:
        return path.removeprefix(self.default.prefix)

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
            if not isinstance(cause, UnreachableError):
                self._abort_unfinished()
            raise cause from None

    def _abort_unfinished(self) -> None:
        for upload in list(self.unfinished):
            with suppress(StorageError):
                upload.abort()

    def classify(self, error: Exception) -> StorageError | None:
        """Translate its error by the start of the text, since a user's names may come later."""
        if not isinstance(error, S3Exception):
            return self.default.classify(error)
        text = " ".join(str(error).split())[:400]
        cause = text.partition(": ")[2]
        if answer := re.match(r"Unknown response error: \w+ \{ response_status: (\d{3})", cause):
            return error_for(int(answer[1]), code_in(str(error)), text)
        if re.match("The key does not exist|The object was not found", cause):
            return MissingError("not found")
        if cause.startswith("Request throttled"):
            return ThrottledError(text)
        named = re.match(r"Unknown CRT error: CRT error \d+: [\w-]+: (\w+)", cause)
        code = named[1] if named else ""
        if re.match("Forbidden|No signing credentials", cause) or "TOKEN" in code:
            return RejectedError(f"the store refused the credentials ({text})")
        if code.endswith("REQUEST_HAS_COMPLETED"):
            return StorageError(
                "an earlier part failed, and the connector keeps no cause; --client boto3 names "
                "it, such as refused credentials"
            )
        if code.startswith(("AWS_IO_SOCKET", "AWS_IO_DNS")):
            return UnreachableError(f"the store is down, or out of reach: {text}")
        if code.startswith(("AWS_ERROR_HTTP_", "AWS_IO_RETRY", "AWS_IO_MAX_RETRIES")):
            return TransientError(text)
        return StorageError(text)


class _MeteredClient(S3Client):  # type: ignore[misc]
    """The connector's own streams all pass through these two calls."""

    backend: ConnectorBackend

    def _client_builder(self) -> Any:
        """The connector takes a private CA only from OpenSSL's variable."""
        ours = self.backend.credentials.variables
        if ca_bundle := self.backend.default.ca_bundle:
            ours["SSL_CERT_FILE"] = ca_bundle
        before = {name: os.environ[name] for name in ours if name in os.environ}
        os.environ.update(ours)
        try:
            return super()._client_builder()
        finally:
            for name in ours:
                del os.environ[name]
            os.environ.update(before)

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
        self._backend.default.abort_upload_of(self._key)

    @contextmanager
    def _noting_errors(self) -> Iterator[None]:
        try:
            with self._transfer.translating():
                yield
        except Exception as error:
            self._failed = True
            self._backend.errors.append(error)
            raise
