"""Google Cloud Storage: parallel uploads joined by compose, and ranged reads."""

import http.client
import os
import re
import ssl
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
from ckptbench.backends.gcs.client import Session, client_on
from ckptbench.backends.gcs.composite import Composite
from ckptbench.backends.gcs.versions import GcsVersions
from ckptbench.backends.http.bodies import fill_from
from ckptbench.backends.http.ranges import check_range
from ckptbench.backends.http.statuses import error_for
from ckptbench.backends.meter import Meter
from ckptbench.errors import (
    MissingError,
    RejectedError,
    StorageError,
    TransientError,
    UnreachableError,
    is_caused_by,
)
from ckptbench.planning.targets import Target
from ckptbench.redaction import redact
from ckptbench.specs.storesettings import TransferSettings
from ckptbench.workloads.listing import FileStatus

_RAPID_WORDS = re.compile("appendable object|zonal (bucket|object)|rapid (bucket|storage)", re.I)
CONTENT_TYPE = "application/octet-stream"


class GcsBackend(Backend):
    option_names = ("anonymous", "ca_bundle", "kms_key_name", "user_project")
    longer_last_part = True

    def __init__(self, target: Target, config: TransferSettings, meter: Meter) -> None:
        super().__init__(target, config, meter)
        name, self._prefix = target.bucket_and_prefix()
        self.session = Session(target, config.concurrency + 2, meter)
        self._client = client_on(self.session, target)
        self._bucket = self._client.bucket(name, user_project=target.options.get("user_project"))
        self._compose_deletes: bool | None = None
        # Retries are ours, so that they are counted.
        self._once = {"retry": None, "timeout": self.timeouts_s}
        self.versions = GcsVersions(self, self._send)

    @property
    def endpoint_url(self) -> str:
        return str(self._client.api_endpoint)

    def blob(self, key: str) -> Any:
        kms_key_name = self.target.options.get("kms_key_name")
        return self._bucket.blob(self._prefix + key, kms_key_name=kms_key_name)

    def share_access(self) -> None:
        if self.target.endpoint_url:
            os.environ["STORAGE_EMULATOR_HOST"] = self.target.endpoint_url

    def describe(self) -> StorageInfo:
        return StorageInfo(endpoint=redact(self.endpoint_url))

    def put(self, key: str, data: memoryview) -> None:
        """One request, from the memory itself. The library would copy it, or send two."""
        blob = self.blob(key)
        if not data:  # The emulator takes an empty file only in the library's form.
            empty = {"checksum": None, **self._once}
            self.request("put", key, partial(blob.upload_from_string, b"", **empty))
            return
        path = f"upload/storage/v1{self._bucket.path}/o"
        query = {"uploadType": "media", "name": blob.name, "kmsKeyName": blob.kms_key_name}
        headers = {"Content-Type": CONTENT_TYPE}
        send = partial(self._send, "POST", path, query, data=data, headers=headers)
        self.request("put", key, lambda: send().json(), len(data))

    def begin(self, key: str, size_bytes: int | None) -> Upload:
        return Composite(self, self.compose, key)

    def get(self, key: str, offset: int, into: memoryview) -> None:
        def receive() -> None:
            wanted = {"Range": f"bytes={offset}-{offset + len(into) - 1}"}
            path = f"download/storage/v1{self.blob(key).path}"
            with self._send("GET", path, {"alt": "media"}, headers=wanted, stream=True) as answer:
                check_range(answer.headers.get("Content-Range"), offset, len(into))
                length = answer.headers.get("Content-Length")
                fill_from(answer.raw, length and int(length), offset, into, self.meter.advance)
                answer.raw.drain_conn()

        self.request("get", key, receive, len(into))

    def compose(self, key: str, sources: Sequence[str], size_bytes: int) -> Sequence[str]:
        """Join objects into one, of that size. Returns the sources that are still there."""
        deleting = self._compose_deletes is not False
        try:
            self._compose(key, sources, deleting=deleting)
        except MissingError:
            # An attempt whose answer was lost has taken the sources with it.
            if not deleting or self.size(key) != size_bytes:
                raise
        except RejectedError as error:
            if not deleting or error.status != 400:
                raise
            self._compose(key, sources, deleting=False)
            self._compose_deletes = False
        if self._compose_deletes is None:  # An emulator may take the request, and delete nothing.
            self._compose_deletes = not self.exists(sources[0])
        return () if deleting and self._compose_deletes else sources

    def _compose(self, key: str, sources: Sequence[str], *, deleting: bool) -> None:
        """The library's own call would leave out the encryption key."""
        body: dict[str, object] = {
            "sourceObjects": [{"name": self._prefix + source} for source in sources],
            "destination": {"contentType": CONTENT_TYPE},
        }
        if deleting:
            body["deleteSourceObjects"] = True
        path = f"storage/v1{self.blob(key).path}/compose"
        query = {"kmsKeyName": self.target.options.get("kms_key_name")}
        self.request("compose", key, lambda: self._send("POST", path, query, json=body).json())

    def publish(self, key: str, data: memoryview) -> None:
        """A run's first write is one of these, and so is the one that meets a Rapid bucket."""
        try:
            self.put(key, data)
        except RejectedError as error:
            services_words = error.reason.replace(self._prefix + key, "")
            if (error.status == 400 and _RAPID_WORDS.search(services_words)) or self._is_rapid():
                raise RejectedError(
                    f"'{self._bucket.name}' is a Rapid (zonal) bucket, which has no compose and "
                    "takes no ordinary upload; mount it with gcsfuse and give that folder, or use "
                    "a regional bucket"
                ) from error
            raise

    def _is_rapid(self) -> bool:
        with suppress(StorageError):  # The user may lack the right to ask.
            ask = partial(self._send, "GET", f"storage/v1{self._bucket.path}", {})
            about = self.request("head", "", lambda: ask().json())
            return bool(about.get("storageClass") == "RAPID" or about.get("locationType") == "zone")
        return False

    def size(self, key: str) -> int:
        blob = self.blob(key)
        self.request("head", key, partial(blob.reload, **self._once))
        return int(blob.size)

    def listing(self, folder: str) -> dict[str, int]:
        return {key: file.size_bytes for key, file in self.dated_listing(folder).items()}

    def dated_listing(self, folder: str) -> dict[str, FileStatus]:
        return {
            blob.name.removeprefix(self._prefix): FileStatus(
                int(blob.size), blob.updated and blob.updated.timestamp()
            )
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
            return error_of(error.code or 0, error.message)
        # The metadata server's outages come as errors that claim to be final.
        unreached = isinstance(error.__cause__, auth_errors.TransportError)
        if isinstance(error, auth_errors.RefreshError) and not (error.retryable or unreached):
            return RejectedError(f"the credentials were refused ({error})")
        if is_caused_by(error, ssl.SSLCertVerificationError):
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
            lost = isinstance(error, requests.ConnectionError | requests.Timeout)
            return UnreachableError(str(error)) if lost else TransientError(str(error))
        if isinstance(error, auth_errors.GoogleAuthError):
            return RejectedError(f"the store wants credentials ({error})")
        return None

    def _send(
        self, method: str, path: str, query: Mapping[str, str | None], **settings: object
    ) -> Any:
        answer = self.session.request(
            method,
            f"{self.endpoint_url}/{path}",
            params={**query, "userProject": self._bucket.user_project},
            timeout=self.timeouts_s,
            **settings,
        )
        if not answer.ok:
            raise error_of(answer.status_code, " ".join(answer.text.split())[:300])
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


def error_of(status: int, message: str) -> StorageError:
    return error_for(status, "", "not found" if status == 404 else f"HTTP {status}: {message}")
