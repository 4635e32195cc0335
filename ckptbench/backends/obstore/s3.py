"""S3 with obstore, on one endpoint or several."""

import os
from collections.abc import Sequence
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from functools import cached_property
from typing import Any

import obstore
from obstore.store import S3Store

from ckptbench.backends.base import Upload
from ckptbench.backends.handover import HandedOver
from ckptbench.backends.http.spreading import Endpoints
from ckptbench.backends.meter import Meter
from ckptbench.backends.obstore import calls
from ckptbench.backends.payloadclient import PayloadClient
from ckptbench.backends.s3.backend import S3Backend
from ckptbench.errors import (
    RejectedError,
    StorageError,
    TransientError,
)
from ckptbench.planning.targets import Target
from ckptbench.specs.storesettings import TransferSettings
from ckptbench.units import MIB
from ckptbench.workloads.image import round_up

# How long an upload waits for its endpoint, where it could start again at another.
_FAIL_OVER_AFTER_S = 2.0


class ObstoreS3Backend(PayloadClient[S3Backend]):
    ordered_parts = True

    def __init__(self, target: Target, config: TransferSettings, meter: Meter) -> None:
        super().__init__(S3Backend(target, config, meter))
        self._region, urls = self.default.bucket_region(), self.default.endpoints.clients
        self._stores = Endpoints(
            {url: self._store_at(url, calls.NO_RETRIES) for url in urls}, meter
        )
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

        path = self.default.prefix + key
        self.request("put", key, send, len(data))

    def get(self, key: str, offset: int, into: memoryview) -> None:
        def receive() -> None:
            with self._stores.one(self.is_passing) as store:
                calls.receive(store, self.default.prefix + key, offset, into, self.meter)

        self.request("get", key, receive, len(into))

    def begin(self, key: str, size_bytes: int | None) -> Upload:
        """A stream cannot start again at another endpoint, so it waits for its own."""
        stores = self._patient_stores if size_bytes is None else self._hasty_stores
        return _Multipart(self, stores, key, size_bytes or 0)

    def take_endpoint(self, key: str, lane: int) -> str:
        """Take an endpoint for a whole upload. Of several, take one that answers."""

        def take() -> str:
            url = self._stores.take(lane)
            try:
                with suppress(FileNotFoundError):
                    obstore.head(self._stores.clients[url], self.default.prefix + key)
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
        return {url: self._store_at(url, retries) for url in self.default.endpoints.clients}

    def size(self, key: str) -> int:
        def head() -> int:
            with self._stores.one(self.is_passing) as store:
                return obstore.head(store, self.default.prefix + key)["size"]

        return self.request("head", key, head)

    def classify(self, error: Exception) -> StorageError | None:
        return calls.classify(error) or self.default.classify(error)

    def is_passing(self, error: Exception) -> bool:
        failure = error if isinstance(error, StorageError) else self.classify(error)
        return isinstance(failure, TransientError)

    def _store_at(self, url: str, retries: Any) -> S3Store:
        bucket = self.default.bucket
        virtual = self.default.wants_virtual_hosts and "." not in bucket
        url = f"https://s3.{self._region}.amazonaws.com" if self.default.is_on_aws else url
        url = url.replace("://", f"://{bucket}.", 1) if virtual else url
        settings = {
            "server_side_encryption": self.default.on_write.get("ServerSideEncryption"),
            "sse_kms_key_id": self.default.on_write.get("SSEKMSKeyId"),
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
                request_payer=self.default.requester_pays,
                credential_provider=self._credentials,
                client_options=calls.client_options(self, self.default.ca_bundle),
                retry_config=retries,
            )
        finally:
            os.environ.update({"AWS_ENDPOINT_URL_S3": shared} if shared else {})

    def _credentials(self) -> Any:
        if not (found := self.default.session.get_credentials()):
            raise RejectedError("no credentials were found; set AWS_PROFILE or AWS_ACCESS_KEY_ID")
        keys = found.get_frozen_credentials()
        return {
            "access_key_id": keys.access_key,
            "secret_access_key": keys.secret_key,
            "token": keys.token,
            "expires_at": datetime.now(UTC) + calls.ASK_AGAIN if keys.token else None,
        }


class _Multipart(Upload):
    """obstore has no call for one part. It takes them in order, and sends them in parallel."""

    def __init__(
        self, backend: ObstoreS3Backend, stores: dict[str, S3Store], key: str, size_bytes: int
    ) -> None:
        self._backend, self._key, self._size_bytes = backend, key, size_bytes
        self._transfer = HandedOver(backend, "put", key)
        with self._transfer.translating():
            self._url: str | None = backend.take_endpoint(key, self._transfer.lane)
        self._store = stores[self._url]

    @cached_property
    def _file(self) -> Any:
        backend = self._backend
        least_bytes = round_up(self._size_bytes // backend.max_parts + 1, MIB)
        return obstore.open_writer(
            self._store,
            backend.default.prefix + self._key,
            attributes=backend._attributes,
            buffer_size=max(backend.config.part_size_bytes or 16 * MIB, least_bytes),
            max_concurrency=self.connections or backend.config.concurrency,
        )

    def put(self, index: int, offset: int, data: memoryview) -> None:
        with self._transfer.translating():
            self._file.write(data if self.parts_stay else bytes(data))
        self._transfer.advance(len(data))

    def finish(self) -> Sequence[str]:
        with self._transfer.translating():
            self._file.close()
        self._end(done=True)
        return ()

    def abort(self) -> None:
        self._end(done=False)
        vars(self).pop("_file", None)  # That cancels the parts in flight.
        self._backend.default.abort_upload_of(self._key)

    def _end(self, *, done: bool) -> None:
        self._transfer.end(done=done)
        if url := self._url:
            self._url = None
            self._backend._stores.give_back(url, failed=not done)
