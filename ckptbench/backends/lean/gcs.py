"""GCS with the lean client. Parts go up as objects, which Google's client then composes."""

from functools import partial
from typing import Any
from urllib.parse import quote, urlencode, urlsplit

import pycurl
from google.auth.transport import mtls

from ckptbench.backends.base import Upload
from ckptbench.backends.gcs.backend import CONTENT_TYPE, GcsBackend, error_of
from ckptbench.backends.gcs.composite import Composite
from ckptbench.backends.lean.base import LeanBackend
from ckptbench.backends.lean.messages import Answer, Request, Wanted
from ckptbench.backends.lean.pool import Pool
from ckptbench.backends.meter import Meter
from ckptbench.errors import TransientError
from ckptbench.planning.targets import Target
from ckptbench.specs.storesettings import TransferSettings


class LeanGcsBackend(LeanBackend[GcsBackend]):
    longer_last_part = GcsBackend.longer_last_part

    def __init__(self, target: Target, config: TransferSettings, meter: Meter) -> None:
        super().__init__(GcsBackend(target, config, meter))
        options, self._url = target.options, self.default.endpoint_url
        self._bucket, self._prefix = target.bucket_and_prefix()
        self._root = urlsplit(self._url).path.rstrip("/")
        self._on_read = _query(userProject=options.get("user_project"))
        self._on_write = self._on_read + _query(kmsKeyName=options.get("kms_key_name"))
        identity = {}
        if self.default.session.is_mtls:
            certificate, key = mtls.default_client_cert_source()()
            identity = {pycurl.SSLCERT_BLOB: certificate, pycurl.SSLKEY_BLOB: key}
        self.pools.append(Pool.like_requests(self, self._url, identity))

    def put(self, key: str, data: memoryview) -> None:
        if data:
            super().put(key, data)
        else:
            self.default.put(key, data)

    def upload(self, key: str, data: memoryview) -> Answer:
        query = f"uploadType=media&name={self._name(key)}{self._on_write}"
        path = f"/upload/storage/v1/b/{self._bucket}/o?{query}"
        answer = self._send("POST", path, {"Content-Type": CONTENT_TYPE}, body=data)
        if not answer.text.lstrip().startswith("{"):
            raise TransientError("the answer to an upload describes no object")
        return answer

    def download(self, key: str, wanted: Wanted, *, is_new: bool = False) -> Answer:
        path = f"/download/storage/v1/b/{self._bucket}/o/{self._name(key)}?alt=media{self._on_read}"
        return self._send("GET", path, {}, wanted=wanted, is_new=is_new)

    def begin(self, key: str, size_bytes: int | None) -> Upload:
        return Composite(self, self.default.compose, key)

    def _name(self, key: str) -> str:
        return quote(self._prefix + key, safe="")

    def _send(
        self, method: str, path: str, headers: dict[str, str], is_new: bool = False, **payload: Any
    ) -> Answer:
        session = self.default.session
        ask_for_a_token = partial(session._auth_request, timeout=self.timeouts_s)
        session.credentials.before_request(ask_for_a_token, method, self._url, headers)
        answer = self.pools[0].send(
            Request(method, self._root + path, headers, **payload), is_new=is_new
        )
        if answer.status < 300:
            return answer
        self.leave_unusual_to_the_sdk(answer)
        raise error_of(answer.status, " ".join(answer.text.split())[:300])


def _query(**values: str | None) -> str:
    text = urlencode({name: value for name, value in values.items() if value})
    return text and f"&{text}"
