"""S3 and GCS with obstore, which moves the payload. The default client lists and deletes."""

import os
import re
from collections.abc import Sequence
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import obstore
from google.auth.credentials import AnonymousCredentials
from obstore.exceptions import BaseError, PermissionDeniedError
from obstore.store import GCSStore, S3Store

from ckptbench.backends.base import Backend, Upload, too_short
from ckptbench.backends.gcs.backend import GcsBackend
from ckptbench.backends.handover import HandedOver
from ckptbench.backends.http.spreading import Endpoints
from ckptbench.backends.http.statuses import code_in, error_for
from ckptbench.backends.meter import Meter
from ckptbench.backends.s3.backend import S3Backend
from ckptbench.errors import (
    MissingError,
    RejectedError,
    StorageError,
    TransientError,
    UnreachableError,
)
from ckptbench.planning.targets import Target
from ckptbench.specs.storesettings import TransferSettings
from ckptbench.units import KIB, MIB
from ckptbench.workloads.image import round_up

_NO_RETRIES: Any = {"max_retries": 0}  # Those of single requests are ours, so they are counted.
# obstore asks for credentials again five minutes before they expire.
_ASK_AGAIN = timedelta(minutes=6)
_STREAM_FROM_BYTES = 256 * KIB
# How long an upload waits for its endpoint, where it could start again at another.
_FAIL_OVER_AFTER_S = 2.0
_STATUS = re.compile(
    r"Error performing \w+ http\S+ in [^-]+- Server returned non-2xx status code: (\d+)"
)
# obstore ends most texts with Rust's dump of the error, in which these have lines of their own.
_NO_ANSWER = re.compile(r"^\s*(kind: (Connect|Timeout)|source: TimedOut),$", re.M)
_ENDS_EARLY = re.compile(
    r"^\s*(source: )?(UnexpectedRange|StartTooLarge|InvalidRangeRequest) \{$", re.M
)
_BAD_CERTIFICATE = re.compile(r"^\s*(error: )?InvalidCertificate\($", re.M)


class ObstoreS3Backend(S3Backend):
    """boto3 finds the endpoint and the credentials, so both clients reach the same store."""

    ordered_parts = True

    def __init__(self, target: Target, config: TransferSettings, meter: Meter) -> None:
        super().__init__(target, config, meter)
        self._region, urls = self.bucket_region(), self._endpoints.clients
        self._stores = Endpoints({url: self._store_at(url, _NO_RETRIES) for url in urls}, meter)
        self._patient_stores = self._stores_that_retry(config.hang_timeout_s)
        self._hasty_stores = self._patient_stores
        if len(urls) > 1:
            self._hasty_stores = self._stores_that_retry(_FAIL_OVER_AFTER_S)
        storage_class = target.options.get("storage_class")
        self._attributes = {"Storage-Class": storage_class} if storage_class else None

    def put(self, key: str, data: memoryview) -> None:
        def send() -> None:
            with self._stores.one(self.is_passing) as store:
                obstore.put(store, path, data, attributes=self._attributes, use_multipart=False)

        path = self._prefix + key
        self.request("put", key, send, len(data))

    def get(self, key: str, offset: int, into: memoryview) -> None:
        def receive() -> None:
            with self._stores.one(self.is_passing) as store:
                _receive(store, self._prefix + key, offset, into, self.meter)

        self.request("get", key, receive, len(into))

    def begin(self, key: str, size_bytes: int | None) -> Upload:
        """Begin the upload of a stream. That cannot start again, so it waits for its endpoint."""
        return _Multipart(self, self._patient_stores, key, size_bytes or 0, self.config.concurrency)

    def begin_with(self, key: str, size_bytes: int, connections: int) -> Upload:
        return _Multipart(self, self._hasty_stores, key, size_bytes, connections)

    def take_endpoint(self, key: str, lane: int) -> str:
        """Take an endpoint for a whole upload. Of several, take one that answers."""

        def take() -> str:
            url = self._stores.take(lane)
            try:
                with suppress(FileNotFoundError):
                    obstore.head(self._stores.clients[url], self._prefix + key)
            except Exception:
                self._stores.give_back(url, failed=True)
                raise
            return url

        if len(self._stores.clients) == 1:
            return self._stores.take(lane)
        return self.request("head", key, take)

    def _stores_that_retry(self, for_s: float) -> dict[str, S3Store]:
        retries = {
            "max_retries": 1_000_000,
            "retry_timeout": timedelta(seconds=for_s),
            "backoff": {
                "init_backoff": timedelta(seconds=0.1),
                "max_backoff": timedelta(seconds=min(2, for_s / 4)),
                "base": 2,
            },
        }
        return {url: self._store_at(url, retries) for url in self._endpoints.clients}

    def size(self, key: str) -> int:
        def head() -> int:
            with self._stores.one(self.is_passing) as store:
                return obstore.head(store, self._prefix + key)["size"]

        return self.request("head", key, head)

    def classify(self, error: Exception) -> StorageError | None:
        return _classify(error) or super().classify(error)

    def _store_at(self, url: str, retries: Any) -> S3Store:
        bucket = self._common["Bucket"]
        virtual = self.wants_virtual_hosts and "." not in bucket
        url = f"https://s3.{self._region}.amazonaws.com" if self.is_on_aws else url
        url = url.replace("://", f"://{bucket}.", 1) if virtual else url
        settings = {
            "server_side_encryption": self._on_write.get("ServerSideEncryption"),
            "sse_kms_key_id": self._on_write.get("SSEKMSKeyId"),
        }
        # obstore lets this variable win over the endpoint that it is given.
        shared = os.environ.pop("AWS_ENDPOINT_URL_S3", None)
        try:
            return S3Store(
                bucket,
                config={name: value for name, value in settings.items() if value},  # type: ignore[arg-type]
                endpoint=url,
                region=self._region,
                virtual_hosted_style_request=virtual,
                unsigned_payload=True,
                request_payer="RequestPayer" in self._common,
                credential_provider=self._credentials,
                client_options=_client_options(self, self.ca_bundle),
                retry_config=retries,
            )
        finally:
            os.environ.update({"AWS_ENDPOINT_URL_S3": shared} if shared else {})

    def _credentials(self) -> Any:
        if not (found := self._session.get_credentials()):
            raise RejectedError("no credentials were found; set AWS_PROFILE or AWS_ACCESS_KEY_ID")
        keys = found.get_frozen_credentials()
        return {
            "access_key_id": keys.access_key,
            "secret_access_key": keys.secret_key,
            "token": keys.token,
            "expires_at": datetime.now(UTC) + _ASK_AGAIN if keys.token else None,
        }


class _Multipart(Upload):
    """obstore has no call for one part. It takes them in order, and sends them in parallel."""

    def __init__(
        self,
        backend: ObstoreS3Backend,
        stores: dict[str, S3Store],
        key: str,
        size_bytes: int,
        connections: int,
    ) -> None:
        self._backend, self._key = backend, key
        self._transfer = HandedOver(backend, "put", key)
        with self._transfer.translating():
            self._url: str | None = backend.take_endpoint(key, self._transfer.lane)
        least_bytes = round_up(size_bytes // backend.max_parts + 1, MIB)
        self._file = obstore.open_writer(
            stores[self._url],
            backend._prefix + key,
            attributes=backend._attributes,
            buffer_size=max(backend.config.part_size_bytes or 16 * MIB, least_bytes),
            max_concurrency=connections,
        )

    def put(self, index: int, offset: int, data: memoryview) -> None:
        self.put_lasting(index, offset, memoryview(bytes(data)))

    def put_lasting(self, index: int, offset: int, data: memoryview) -> None:
        with self._transfer.translating():
            self._file.write(data)
        self._transfer.advance(len(data))

    def finish(self) -> Sequence[str]:
        with self._transfer.translating():
            self._file.close()
        self._end(done=True)
        return ()

    def abort(self) -> None:
        self._end(done=False)
        vars(self).pop("_file", None)  # That cancels the parts in flight.
        self._backend.abort_upload_of(self._key)

    def _end(self, *, done: bool) -> None:
        self._transfer.end(done=done)
        if url := self._url:
            self._url = None
            self._backend._stores.give_back(url, failed=not done)


class ObstoreGcsBackend(GcsBackend):
    """Parts go up through obstore as objects, which the default client then composes."""

    def __init__(self, target: Target, config: TransferSettings, meter: Meter) -> None:
        super().__init__(target, config, meter)
        anonymous = isinstance(self._session.credentials, AnonymousCredentials)
        ca_bundle = target.options.get("ca_bundle") or os.environ.get("REQUESTS_CA_BUNDLE")
        self._store = GCSStore(
            self._bucket.name,
            base_url=self._client.api_endpoint,
            skip_signature=anonymous,
            credential_provider=self._token,
            client_options=_client_options(self, ca_bundle),
            retry_config=_NO_RETRIES,
        )

    def put(self, key: str, data: memoryview) -> None:
        if not data:
            return super().put(key, data)
        send = partial(obstore.put, self._store, self._prefix + key, data, use_multipart=False)
        self.request("put", key, send, len(data))
        return None

    def get(self, key: str, offset: int, into: memoryview) -> None:
        receive = partial(_receive, self._store, self._prefix + key, offset, into, self.meter)
        self.request("get", key, receive, len(into))

    def connect(self) -> None:
        super().connect()
        try:
            self.get(f"{os.urandom(4).hex()}.connect", 0, memoryview(bytearray(1)))
        except (MissingError, RejectedError):
            return

    def classify(self, error: Exception) -> StorageError | None:
        return _classify(error) or super().classify(error)

    def _token(self) -> Any:
        credentials = self._session.credentials
        if not credentials.valid:
            credentials.refresh(self._session._auth_request)
        return {"token": credentials.token or "", "expires_at": datetime.now(UTC) + _ASK_AGAIN}


def _client_options(backend: Backend, ca_bundle: str | None) -> Any:
    """Its `timeout` covers a whole body, and its `read_timeout` all of an upload."""
    options: dict[str, object] = {
        "allow_http": True,
        "connect_timeout": timedelta(seconds=backend.timeouts_s[0]),
        "timeout": timedelta(seconds=0.9 * backend.config.hang_timeout_s),
    }
    return options | ({"root_certificate": Path(ca_bundle).read_bytes()} if ca_bundle else {})


def _receive(store: Any, path: str, offset: int, into: memoryview, meter: Meter) -> None:
    end, done = offset + len(into), 0
    if len(into) < _STREAM_FROM_BYTES:
        data = obstore.get_range(store, path, start=offset, end=end)
        if (done := len(data)) == len(into):
            into[:] = data
    else:
        answer, array = obstore.get(store, path, options={"range": (offset, end)}), np.asarray(into)
        for chunk in answer.stream(min_chunk_size=1):
            array[done : done + len(chunk)] = np.frombuffer(chunk, np.uint8)  # Outside the GIL.
            done += len(chunk)
            meter.advance(len(chunk))
    if done < len(into):
        raise too_short(end)


def _classify(error: Exception) -> StorageError | None:
    """Translate obstore's error. Its text names the user's paths, so no word of it may decide."""
    if isinstance(error, FileNotFoundError) and not error.errno:
        return MissingError("not found")
    if not isinstance(error, BaseError) and type(error) is not OSError:
        return None
    message, _, dump = str(error).partition("\n\nDebug source:\n")
    text = " ".join(message.split())[:400]
    status = _STATUS.search(message)
    if isinstance(error, PermissionDeniedError) or (status and status[1] == "403"):
        return RejectedError(f"the store refused the credentials ({text})")
    if status:
        return error_for(int(status[1]), code_in(message[status.end() :]), text)
    if _ENDS_EARLY.search(dump):
        return MissingError("the file ends too early")
    if _BAD_CERTIFICATE.search(dump):
        return RejectedError(f"{text}; name a private CA in --storage-option ca_bundle=FILE")
    return UnreachableError(text) if _NO_ANSWER.search(dump) else TransientError(text)
