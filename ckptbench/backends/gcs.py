"""Google Cloud Storage: parallel uploads joined by compose, and ranged reads."""

import http.client
import os
import threading
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import google.api_core.exceptions as api_errors
import google.auth.exceptions as auth_errors
import requests
import urllib3.exceptions

from ckptbench.analysis.schema import StorageInfo
from ckptbench.backends.base import Backend, Upload
from ckptbench.backends.gcsclient import Session, client_on
from ckptbench.backends.httpbodies import fill_from
from ckptbench.backends.meter import Meter
from ckptbench.errors import MissingError, RejectedError, StorageError, TransientError
from ckptbench.planning.config import Config
from ckptbench.planning.targets import Target
from ckptbench.redaction import redact

MAX_COMPOSE_SOURCES = 32
_CONTENT_TYPE = "application/octet-stream"


class GcsBackend(Backend):
    option_names = ("anonymous", "ca_bundle", "kms_key_name", "user_project")
    longer_last_part = True

    def __init__(self, target: Target, config: Config, meter: Meter) -> None:
        super().__init__(target, config, meter)
        name, self._prefix = target.bucket_and_prefix()
        self._session = Session(target, config.concurrency + 2, meter.tick)
        self._client = client_on(self._session, target)
        self._bucket = self._client.bucket(name, user_project=target.options.get("user_project"))
        # Retries are ours, so that they are counted. Every request here is safe to repeat.
        self._once = {"retry": None, "timeout": self.timeouts_s}

    def blob(self, key: str) -> Any:
        kms_key_name = self.target.options.get("kms_key_name")
        return self._bucket.blob(self._prefix + key, kms_key_name=kms_key_name)

    def share_access(self) -> None:
        if self.target.endpoint_url:
            os.environ["STORAGE_EMULATOR_HOST"] = self.target.endpoint_url

    def describe(self) -> StorageInfo:
        return StorageInfo(endpoint=redact(self._client.api_endpoint))

    def put(self, key: str, data: memoryview) -> None:
        """One request, from the memory itself. The library would copy it, or send two."""
        blob = self.blob(key)
        if not data:  # The emulator takes an empty file only in the library's form.
            empty = {"checksum": None, **self._once}
            self.request("put", key, partial(blob.upload_from_string, b"", **empty))
            return
        path = f"upload/storage/v1{self._bucket.path}/o"
        query = {"uploadType": "media", "name": blob.name, "kmsKeyName": blob.kms_key_name}
        headers = {"Content-Type": _CONTENT_TYPE}
        send = partial(self._send, "POST", path, query, data=data, headers=headers)
        self.request("put", key, lambda: send().json(), len(data))

    def begin(self, key: str, size_bytes: int | None) -> Upload:
        return _Composite(self, key)

    def get(self, key: str, offset: int, into: memoryview) -> None:
        def receive() -> None:
            wanted = {"Range": f"bytes={offset}-{offset + len(into) - 1}"}
            path = f"download/storage/v1{self.blob(key).path}"
            with self._send("GET", path, {"alt": "media"}, headers=wanted, stream=True) as answer:
                length = answer.headers.get("Content-Length")
                fill_from(answer.raw, length and int(length), offset, into, self.meter.tick)
                answer.raw.drain_conn()

        self.request("get", key, receive, len(into))

    def compose(self, key: str, sources: Sequence[str]) -> None:
        """Join objects into one. The library's own call would leave out the encryption key."""
        body = {
            "sourceObjects": [{"name": self._prefix + source} for source in sources],
            "destination": {"contentType": _CONTENT_TYPE},
        }
        path = f"storage/v1{self.blob(key).path}/compose"
        query = {"kmsKeyName": self.target.options.get("kms_key_name")}
        self.request("compose", key, lambda: self._send("POST", path, query, json=body).json())

    def size(self, key: str) -> int:
        blob = self.blob(key)
        self.request("head", key, partial(blob.reload, **self._once))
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
                self.request("delete", key, partial(self.blob(key).delete, **self._once))

    def classify(self, error: Exception) -> StorageError | None:
        if isinstance(error, api_errors.GoogleAPICallError):
            return _for_status(error.code or 0, error.message)
        # The metadata server's outages come as errors that claim to be final.
        unreached = isinstance(error.__cause__, auth_errors.TransportError)
        if isinstance(error, auth_errors.RefreshError) and not (error.retryable or unreached):
            return RejectedError(f"the credentials were refused ({error})")
        if "CERTIFICATE_VERIFY_FAILED" in str(error):
            return RejectedError(f"{error}; name a private CA in --storage-option ca_bundle=FILE")
        broken_link = (
            requests.RequestException,
            urllib3.exceptions.HTTPError,
            http.client.HTTPException,
            auth_errors.TransportError,
            auth_errors.RefreshError,
            ConnectionError,
        )
        if isinstance(error, broken_link):
            return TransientError(str(error))
        if isinstance(error, auth_errors.GoogleAuthError):
            return RejectedError(f"the store wants credentials ({error})")
        return None

    def _send(
        self, method: str, path: str, query: Mapping[str, str | None], **settings: object
    ) -> Any:
        answer = self._session.request(
            method,
            f"{self._client.api_endpoint}/{path}",
            params={**query, "userProject": self._bucket.user_project},
            timeout=self.timeouts_s,
            **settings,
        )
        if not answer.ok:
            raise _for_status(answer.status_code, " ".join(answer.text.split())[:300])
        return answer

    def _pages(self, folder: str, **arguments: str) -> Iterator[Any]:
        prefix = f"{self._prefix}{folder}/" if folder else self._prefix

        def fetch(token: str | None) -> tuple[Any, str | None]:
            blobs = self._client.list_blobs(
                self._bucket, prefix=prefix, page_token=token, **arguments, **self._once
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
        self._lock = threading.Lock()
        self._temporary: list[str] = []
        self._loose: dict[int, dict[int, str]] = defaultdict(dict)
        """The parts that have landed, by the group that one compose takes."""
        self._joined: dict[int, str] = {}

    def put(self, index: int, offset: int, data: memoryview) -> None:
        """A group is joined as it fills, beside the uploads, unless it may be the whole file."""
        part = self._new_key("part")
        self._backend.put(part, data)
        with self._lock:
            self._loose[index // MAX_COMPOSE_SOURCES][index] = part
            full = [n for n, parts in self._loose.items() if len(parts) == MAX_COMPOSE_SOURCES]
            alone = len(self._temporary) == MAX_COMPOSE_SOURCES
            taken = {} if alone else {group: self._loose.pop(group) for group in full}
        for group, parts in taken.items():
            self._joined[group] = self._join(_in_order(parts))

    def finish(self) -> Sequence[str]:
        groups = {n: [key] for n, key in self._joined.items()}
        groups |= {n: _in_order(parts) for n, parts in self._loose.items()}
        sources = [key for n in sorted(groups) for key in groups[n]]
        while len(sources) > MAX_COMPOSE_SOURCES:
            starts = range(0, len(sources), MAX_COMPOSE_SOURCES)
            sources = [self._join(sources[start : start + MAX_COMPOSE_SOURCES]) for start in starts]
        self._backend.compose(self._key, sources)
        return self._temporary

    def abort(self) -> None:
        self._backend.delete(self._temporary)

    def _join(self, sources: list[str]) -> str:
        joined = self._new_key("join")
        self._backend.compose(joined, sources)
        return joined

    def _new_key(self, kind: str) -> str:
        with self._lock:
            self._temporary.append(f"{self._key}.{kind}-{len(self._temporary):05}")
            return self._temporary[-1]


def _in_order(keys: dict[int, str]) -> list[str]:
    return [keys[number] for number in sorted(keys)]


def _for_status(status: int, message: str) -> StorageError:
    reason = f"HTTP {status}: {message}"
    if status in (404, 416):
        return MissingError("not found" if status == 404 else "the file ends too early")
    if status == 401:
        return RejectedError(f"the store refused the credentials ({reason})")
    transient = status in (408, 429, 500, 502, 503, 504)
    return TransientError(reason) if transient else RejectedError(reason)
