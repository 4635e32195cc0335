"""S3 with the lean client. One request of boto3's shows it the address and the region to use."""

import re
import secrets
import threading
from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple
from urllib.parse import quote, urlsplit

import botocore.exceptions as boto_errors
import pycurl
from botocore.httpsession import get_cert_path
from botocore.utils import get_environ_proxies

from ckptbench.backends.base import Upload
from ckptbench.backends.http.spreading import Endpoints
from ckptbench.backends.http.statuses import code_in
from ckptbench.backends.lean.base import LeanBackend, UnusualError
from ckptbench.backends.lean.messages import Answer, Request, Wanted
from ckptbench.backends.lean.pool import Pool
from ckptbench.backends.meter import Meter
from ckptbench.backends.s3.backend import Multipart, S3Backend
from ckptbench.errors import TransientError
from ckptbench.planning.targets import Target
from ckptbench.specs.storesettings import TransferSettings

_SCOPE = re.compile(r"AWS4-HMAC-SHA256 Credential=.*/\d{8}/([^/]*)/s3/aws4_request")
_DOT_SEGMENT = re.compile(r"/\.\.?(/|\?|$)")
_MESSAGE = re.compile(r"<Message>([^<]*)</Message>")
_HEADERS = {
    "ServerSideEncryption": "x-amz-server-side-encryption",
    "SSEKMSKeyId": "x-amz-server-side-encryption-aws-kms-key-id",
    "StorageClass": "x-amz-storage-class",
}


class _Route(NamedTuple):
    pool: Pool
    prefix: str
    """The escaped path of the target's folder."""


class LeanS3Backend(LeanBackend[S3Backend]):
    def __init__(self, target: Target, config: TransferSettings, meter: Meter) -> None:
        super().__init__(S3Backend(target, config, meter))
        sdk = self.default
        self._endpoints = Endpoints({url: url for url in sdk.endpoints.clients}, meter)
        self._routes: dict[str, _Route] = {}
        self._locks = {url: threading.Lock() for url in sdk.endpoints.clients}
        self._probe = f"{secrets.token_hex(4)}.connect"  # A store limits the rate of each key.
        self._credentials = sdk.session.get_credentials()
        self._always = {"x-amz-content-sha256": "UNSIGNED-PAYLOAD"}
        if sdk.requester_pays:
            self._always["x-amz-request-payer"] = "requester"
        self._on_write = self._always | {
            _HEADERS[name]: " ".join(value.split()) for name, value in sdk.on_write.items()
        }

    def upload(self, key: str, data: memoryview) -> Answer:
        return self._send("PUT", key, "", self._on_write, body=data)

    def download(self, key: str, wanted: Wanted, *, is_new: bool = False) -> Answer:
        return self._send("GET", key, "", self._always, wanted=wanted, is_new=is_new)

    def begin(self, key: str, size_bytes: int | None) -> Upload:
        return _LeanMultipart(self, key, self.default.new_upload_id(key))

    def upload_part(self, key: str, upload_id: str, number: int, data: memoryview) -> str:
        query = f"?partNumber={number}&uploadId={quote(upload_id, safe='')}"
        if etag := self._send("PUT", key, query, self._always, body=data).header("etag"):
            return etag
        raise TransientError("the store gave a part no ETag")

    def _send(
        self,
        method: str,
        key: str,
        query: str,
        headers: Mapping[str, str],
        is_new: bool = False,
        **payload: Any,
    ) -> Answer:
        with self._endpoints.one(self.default.is_passing) as url:
            pool, prefix = self._routes.get(url) or self._learn_route(url)
            path, keys = f"{prefix}{quote(key)}{query}", self._credentials.get_frozen_credentials()
            if _DOT_SEGMENT.search(path):  # libcurl would resolve it, and reach another object.
                raise UnusualError
            if keys.token:
                headers = {**headers, "x-amz-security-token": keys.token}
            request = Request(method, path, headers, keys=keys[:2], **payload)
            answer = pool.send(request, is_new=is_new)
            if answer.status < 300:
                if code := code_in(answer.text):
                    raise TransientError(f"the store gave the error {code} under a good status")
                return answer
            if answer.status < 400:
                raise self.redirected()
            message = _MESSAGE.search(answer.text)
            code = code_in(answer.text) or str(answer.status)
            raise self.default.error_of(answer.status, code, message[1] if message else "")

    def _learn_route(self, url: str) -> _Route:
        with self._locks[url]:
            if url not in self._routes and not self.obstacle:
                self._learn_from(url, self._request_of_boto3(url))
        if url not in self._routes:
            raise UnusualError
        return self._routes[url]

    def _learn_from(self, url: str, request: Any) -> None:
        scope = _SCOPE.match(request.headers.get("Authorization", b"").decode())
        place = urlsplit(request.url)
        proxy = get_environ_proxies(request.url).get(place.scheme)
        if not (scope and place.path.endswith(self._probe)):
            self.obstacle = "the bucket signs its requests in a way of its own"
            return
        authorities = self.default.ca_bundle or get_cert_path(True)
        signing = {pycurl.AWS_SIGV4: f"aws:amz:{scope[1]}:s3"}
        self.pools.append(pool := Pool(self, request.url, authorities, proxy, signing))
        self._routes[url] = _Route(pool, place.path.removesuffix(self._probe))

    def _request_of_boto3(self, url: str) -> Any:
        """Have boto3 ask for a file, and give its last request, after any redirect."""
        client, sent, thread = self.default.endpoints.clients[url], [], threading.get_ident()

        def note(request: Any, **_: object) -> None:
            if threading.get_ident() == thread:
                sent.append(request)

        client.meta.events.register("before-send.s3.HeadObject", note)
        try:
            client.head_object(Bucket=self.default.bucket, Key=self.default.prefix + self._probe)
        except boto_errors.ClientError as error:
            if self.default.is_passing(error):  # It may have come in place of a redirect.
                raise
        finally:
            client.meta.events.unregister("before-send.s3.HeadObject", note)
        return sent[-1]


class _LeanMultipart(Multipart):
    def __init__(self, lean: LeanS3Backend, key: str, upload_id: str) -> None:
        super().__init__(lean.default, key, upload_id)
        self._lean, self._upload_id = lean, upload_id

    def send_part(self, number: int, data: memoryview) -> str:
        attempt = partial(self._lean.upload_part, self._key, self._upload_id, number, data)
        by_the_sdk = partial(super().send_part, number, data)
        return self._lean.or_else("put", self._key, attempt, len(data), by_the_sdk)
