"""GCS with obstore."""

import os
from datetime import UTC, datetime
from functools import partial
from typing import Any

import obstore
from google.auth.credentials import AnonymousCredentials
from obstore.store import GCSStore

from ckptbench.backends.base import Upload
from ckptbench.backends.gcs.backend import GcsBackend
from ckptbench.backends.gcs.composite import Composite
from ckptbench.backends.meter import Meter
from ckptbench.backends.obstore import calls
from ckptbench.backends.payloadclient import PayloadClient
from ckptbench.errors import (
    MissingError,
    RejectedError,
    StorageError,
)
from ckptbench.planning.targets import Target
from ckptbench.specs.storesettings import TransferSettings


class ObstoreGcsBackend(PayloadClient[GcsBackend]):
    """Parts go up through obstore as objects, which the default client then composes."""

    longer_last_part = GcsBackend.longer_last_part

    def __init__(self, target: Target, config: TransferSettings, meter: Meter) -> None:
        super().__init__(GcsBackend(target, config, meter))
        bucket, self._prefix = target.bucket_and_prefix()
        anonymous = isinstance(self.default.session.credentials, AnonymousCredentials)
        ca_bundle = target.options.get("ca_bundle") or os.environ.get("REQUESTS_CA_BUNDLE")
        self._store = GCSStore(
            bucket,
            base_url=self.default.endpoint_url,
            skip_signature=anonymous,
            credential_provider=self._token,
            client_options=calls.client_options(self, ca_bundle),
            retry_config=calls.NO_RETRIES,
        )

    def put(self, key: str, data: memoryview) -> None:
        if not data:
            self.default.put(key, data)
            return
        send = partial(obstore.put, self._store, self._prefix + key, data, use_multipart=False)
        self.request("put", key, send, len(data))

    def begin(self, key: str, size_bytes: int | None) -> Upload:
        return Composite(self, self.default.compose, key)

    def get(self, key: str, offset: int, into: memoryview) -> None:
        receive = partial(calls.receive, self._store, self._prefix + key, offset, into, self.meter)
        self.request("get", key, receive, len(into))

    def connect(self) -> None:
        super().connect()
        try:
            self.get(f"{os.urandom(4).hex()}.connect", 0, memoryview(bytearray(1)))
        except (MissingError, RejectedError):
            return

    def classify(self, error: Exception) -> StorageError | None:
        return calls.classify(error) or self.default.classify(error)

    def _token(self) -> Any:
        credentials = self.default.session.credentials
        if not credentials.valid:
            credentials.refresh(self.default.session._auth_request)
        return {"token": credentials.token or "", "expires_at": datetime.now(UTC) + calls.ASK_AGAIN}
