"""Google Cloud Storage: parallel uploads joined by compose, and ranged reads."""

import http.client
import io
import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import Any
from urllib.parse import urlsplit

import google.api_core.exceptions as api_errors
import google.auth.exceptions as auth_errors
import requests
import urllib3.exceptions
from google.auth.credentials import AnonymousCredentials
from google.cloud import storage
from google.cloud.storage.exceptions import DataCorruption, InvalidResponse

from ckptbench.analysis.schema import StorageInfo
from ckptbench.backends.base import Backend, Upload, too_short
from ckptbench.backends.meter import Meter
from ckptbench.backends.views import ViewReader, ViewWriter
from ckptbench.errors import MissingError, RejectedError, StorageError, TransientError, UsageError
from ckptbench.planning.config import Config
from ckptbench.planning.option import FLAG
from ckptbench.planning.targets import Target
from ckptbench.redaction import redact
from ckptbench.units import MIB

MAX_COMPOSE_SOURCES = 32
# Up to here the library sends one request, and insists on `bytes` for it.
_ONE_REQUEST_BYTES = 8 * MIB


class GcsBackend(Backend):
    option_names = ("anonymous", "ca_bundle", "kms_key_name", "user_project")

    def __init__(self, target: Target, config: Config, meter: Meter) -> None:
        super().__init__(target, config, meter)
        name, self._prefix = target.bucket_and_prefix()
        self._client = self._make_client()
        self._bucket = self._client.bucket(name, user_project=target.options.get("user_project"))
        # Retries are ours, so that they are counted. Every request here is safe to repeat.
        self.once = {"retry": None, "timeout": (min(10.0, self.timeout_s), self.timeout_s)}

    def _make_client(self) -> Any:
        # The client would otherwise look the bucket up in the background, during a measurement.
        os.environ.setdefault("DISABLE_GCS_PYTHON_CLIENT_OTEL_BUCKET_METADATA", "true")
        endpoint = self.target.endpoint_url
        # Only Google's own hosts get the user's token, unless `anonymous=false` says otherwise.
        emulator = bool(endpoint) and not str(urlsplit(endpoint).hostname).endswith(
            ".googleapis.com"
        )
        anonymous = FLAG.parse(self.target.options.get("anonymous", str(emulator)))
        try:
            client = storage.Client(
                project=None,
                credentials=AnonymousCredentials() if anonymous else None,
                client_options={"api_endpoint": endpoint} if endpoint else None,
            )
        except auth_errors.GoogleAuthError as error:
            raise UsageError(redact(f"no usable Google credentials: {error}")) from error
        session = client._http  # The library has no setting for its pool of 10 connections.
        for scheme in ("http://", "https://"):
            adapter = session.get_adapter(scheme)
            adapter.init_poolmanager(2, self.config.concurrency + 2)
        session.verify = self.target.options.get("ca_bundle", session.verify)
        return client

    def blob(self, key: str) -> Any:
        kms_key_name = self.target.options.get("kms_key_name")
        return self._bucket.blob(self._prefix + key, kms_key_name=kms_key_name)

    def describe(self) -> StorageInfo:
        return StorageInfo(endpoint=redact(self._client.api_endpoint))

    def put(self, key: str, data: memoryview) -> None:
        def send() -> None:
            small = len(data) <= _ONE_REQUEST_BYTES
            body = io.BytesIO(data) if small else ViewReader(data, self.meter.tick)
            self.blob(key).upload_from_file(body, size=len(data), checksum=None, **self.once)

        self.request("put", key, send, len(data))

    def begin(self, key: str, size_bytes: int | None) -> Upload:
        return _Composite(self, key)

    def get(self, key: str, offset: int, into: memoryview) -> None:
        def receive() -> None:
            writer = ViewWriter(into, self.meter.tick)
            self.blob(key).download_to_file(
                writer,
                start=offset,
                end=offset + len(into) - 1,
                raw_download=True,
                checksum=None,
                single_shot_download=True,
                **self.once,
            )
            if writer.offered_bytes < len(into):
                raise too_short(offset + len(into))
            if writer.offered_bytes > len(into):
                raise StorageError("the store ignored the range that was asked for")

        self.request("get", key, receive, len(into))

    def size(self, key: str) -> int:
        blob = self.blob(key)
        self.request("head", key, partial(blob.reload, **self.once))
        return int(blob.size)

    def listing(self, folder: str) -> dict[str, int]:
        return {
            blob.name.removeprefix(self._prefix): int(blob.size)
            for page in self._pages(folder)
            for blob in page
        }

    def folders(self, folder: str) -> list[str]:
        pages = self._pages(folder, delimiter="/")
        return sorted({prefix.split("/")[-2] for page in pages for prefix in page.prefixes})

    def delete(self, keys: Sequence[str]) -> None:
        for key in keys:
            with suppress(MissingError):
                self.request("delete", key, partial(self.blob(key).delete, **self.once))

    def classify(self, error: Exception) -> StorageError | None:
        if isinstance(error, api_errors.GoogleAPICallError):
            return _for_status(error.code or 0, error.message)
        if isinstance(error, InvalidResponse):
            return _for_status(error.response.status_code, error.response.text[:200])
        if isinstance(error, auth_errors.RefreshError) and not error.retryable:
            return RejectedError(f"the credentials were refused ({error})")
        if "CERTIFICATE_VERIFY_FAILED" in str(error):
            return RejectedError(f"{error}; name a private CA in REQUESTS_CA_BUNDLE")
        broken_link = (
            requests.RequestException,
            urllib3.exceptions.HTTPError,
            http.client.HTTPException,
            auth_errors.TransportError,
            auth_errors.RefreshError,
            DataCorruption,
            ConnectionError,
        )
        if isinstance(error, broken_link):
            return TransientError(str(error))
        if isinstance(error, auth_errors.GoogleAuthError):
            return RejectedError(f"the store wants credentials ({error})")
        return None

    def _pages(self, folder: str, **arguments: str) -> Iterator[Any]:
        prefix = f"{self._prefix}{folder}/" if folder else self._prefix

        def fetch(token: str | None) -> tuple[Any, str | None]:
            blobs = self._client.list_blobs(
                self._bucket, prefix=prefix, page_token=token, **arguments, **self.once
            )
            try:
                return next(blobs.pages), blobs.next_page_token
            except api_errors.NotFound:
                raise RejectedError(f"the bucket '{self._bucket.name}' does not exist") from None

        token = None
        while True:
            page, token = self.request("list", folder, partial(fetch, token))
            yield page
            if not token:
                return


class _Composite(Upload):
    """Parts are temporary objects beside the file, so that whatever removes it removes them."""

    def __init__(self, backend: GcsBackend, key: str) -> None:
        self._backend, self._key = backend, key
        self._parts: dict[int, str] = {}
        self._joined: list[str] = []

    def put(self, index: int, offset: int, data: memoryview) -> None:
        self._parts[index] = f"{self._key}.part-{index:05}"
        self._backend.put(self._parts[index], data)

    def finish(self) -> Sequence[str]:
        sources = [self._parts[index] for index in sorted(self._parts)]
        while len(sources) > MAX_COMPOSE_SOURCES:
            groups = range(0, len(sources), MAX_COMPOSE_SOURCES)
            sources = [self._join(sources[start : start + MAX_COMPOSE_SOURCES]) for start in groups]
        self._compose(self._key, sources)
        return [*self._parts.values(), *self._joined]

    def abort(self) -> None:
        self._backend.delete([*self._parts.values(), *self._joined])

    def _join(self, sources: list[str]) -> str:
        self._joined.append(f"{self._key}.join-{len(self._joined):05}")
        self._compose(self._joined[-1], sources)
        return self._joined[-1]

    def _compose(self, key: str, sources: list[str]) -> None:
        backend = self._backend
        blob = backend.blob(key)
        blob.content_type = "application/octet-stream"
        blobs = [backend.blob(source) for source in sources]
        backend.request("compose", key, partial(blob.compose, blobs, **backend.once))


def _for_status(status: int, message: str) -> StorageError:
    reason = f"HTTP {status}: {message}"
    if status in (404, 416):
        return MissingError("not found" if status == 404 else "the file ends too early")
    if status == 401:
        return RejectedError(f"the store refused the credentials ({reason})")
    # 410 ends a resumable session, and the next attempt opens a new one.
    transient = status in (408, 410, 429, 500, 502, 503, 504)
    return TransientError(reason) if transient else RejectedError(reason)
