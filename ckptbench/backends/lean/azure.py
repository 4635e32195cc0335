"""Azure with the lean client. Azure's SDK makes the SAS or the token that its requests carry."""

import base64
import threading
import time
from datetime import UTC, datetime, timedelta
from email.utils import formatdate
from functools import partial
from typing import Any
from urllib.parse import quote, urlsplit

from azure.storage.blob import generate_container_sas

from ckptbench.backends.azure.account import RENEW_BEFORE_S
from ckptbench.backends.azure.backend import AzureBackend
from ckptbench.backends.azure.blocks import Blocks
from ckptbench.backends.base import Upload
from ckptbench.backends.lean.base import LeanBackend
from ckptbench.backends.lean.messages import Answer, Request, Wanted
from ckptbench.backends.lean.pool import Pool
from ckptbench.backends.meter import Meter
from ckptbench.planning.targets import Target
from ckptbench.specs.storesettings import TransferSettings

_SCOPE = "https://storage.azure.com/.default"
_SAS_LIFETIME = timedelta(hours=1)
_LEAST_USE_S = 30


class LeanAzureBackend(LeanBackend[AzureBackend]):
    max_parts = AzureBackend.max_parts
    longer_last_part = AzureBackend.longer_last_part

    def __init__(self, target: Target, config: TransferSettings, meter: Meter) -> None:
        super().__init__(AzureBackend(target, config, meter))
        url, self._container = self.default.account.url, self.default.container.container_name
        self._root = f"{urlsplit(url).path.rstrip('/')}/{self._container}/"
        self._lock, self._renew_at = threading.Lock(), 0.0
        self._query, self._headers = "", dict[str, str]()
        self.pools.append(Pool.like_requests(self, url, {}))

    def upload(self, key: str, data: memoryview) -> Answer:
        return self._send("PUT", key, "", {"x-ms-blob-type": "BlockBlob"}, body=data)

    def download(self, key: str, wanted: Wanted, *, is_new: bool = False) -> Answer:
        return self._send("GET", key, "", {}, wanted=wanted, is_new=is_new)

    def begin(self, key: str, size_bytes: int | None) -> Upload:
        return Blocks(self.default, self._stage, key)

    def prune(self, folder: str) -> None:
        self.default.prune(folder)

    def _stage(self, key: str, block_id: str, data: memoryview) -> None:
        query = f"comp=block&blockid={quote(base64.b64encode(block_id.encode()), safe='')}"
        attempt = partial(self._send, "PUT", key, query, {}, body=data)
        by_the_sdk: Any = partial(self.default.stage, key, block_id, data)
        self.or_else("put", key, attempt, len(data), by_the_sdk)

    def _send(
        self,
        method: str,
        key: str,
        query: str,
        headers: dict[str, str],
        is_new: bool = False,
        **payload: Any,
    ) -> Answer:
        self._renew_access()
        query = "&".join(filter(None, (query, self._query)))
        path = self._root + quote(self.default.prefix + key) + f"?{query}" * bool(query)
        usual = {"x-ms-version": self.default.container.api_version}
        headers = {**usual, "x-ms-date": formatdate(usegmt=True), **self._headers, **headers}
        answer = self.pools[0].send(Request(method, path, headers, **payload), is_new=is_new)
        if answer.status < 300:
            return answer
        self.leave_unusual_to_the_sdk(answer)
        raise self.default.error_of(answer.status, answer.header("x-ms-error-code") or "")

    def _renew_access(self) -> None:
        account = self.default.account
        with self._lock:
            if time.time() < self._renew_at:
                return
            expires = datetime.now(UTC) + _SAS_LIFETIME
            self._query = account.sas_token or ""
            if account.key:
                self._query = generate_container_sas(
                    str(account.name),
                    self._container,
                    account.key,
                    permission="rcw",
                    expiry=expires,
                )
            elif account.identity:
                token = account.identity.get_token(_SCOPE)
                self._headers = {"Authorization": f"Bearer {token.token}"}
                expires = datetime.fromtimestamp(token.expires_on, UTC)
            self._renew_at = max(expires.timestamp() - RENEW_BEFORE_S, time.time() + _LEAST_USE_S)
