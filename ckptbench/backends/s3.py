"""S3 and compatible stores, on boto3: multipart uploads from memory and ranged reads into it."""

import base64
import hashlib
import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import boto3
import botocore.config
import botocore.exceptions as boto_errors
import botocore.handlers
import botocore.parsers
import botocore.session
import urllib3.exceptions

from ckptbench.analysis.schema import StorageInfo
from ckptbench.backends.base import Backend, Upload
from ckptbench.backends.httpbodies import SocketBody, fill_from
from ckptbench.backends.meter import Meter
from ckptbench.errors import (
    MissingError,
    RejectedError,
    StorageError,
    ThrottledError,
    TransientError,
    UnreachableError,
    UsageError,
)
from ckptbench.options.values import FLAG
from ckptbench.planning.config import Config
from ckptbench.planning.targets import Target
from ckptbench.redaction import SECRET_VARIABLES, redact
from ckptbench.units import KIB
from ckptbench.version import __version__

# Up to here a copy is cheaper than a stream: headers and body then leave in one packet.
_INLINE_BYTES = 64 * KIB
_BUSY_CODES = ("SlowDown", "ServiceUnavailable", "ThrottlingException", "KMS.ThrottlingException")
_TRANSIENT_CODES = (
    "RequestTimeout",
    "InternalError",
    "OperationAborted",
    "IncompleteBody",
    "ConditionalRequestConflict",
)
_DIRECTORY_BUCKETS = ("--x-s3", "--xa-s3")  # S3 Express takes no MD5.
_BAD_CREDENTIALS = ("InvalidAccessKeyId", "SignatureDoesNotMatch", "InvalidToken", "ExpiredToken")
_WRITE_OPTIONS = {
    "sse": "ServerSideEncryption",
    "sse_kms_key_id": "SSEKMSKeyId",
    "storage_class": "StorageClass",
}
_CLIENT_OPTIONS = {
    "access_key_id": "aws_access_key_id",
    "secret_access_key": "aws_secret_access_key",
    "session_token": "aws_session_token",
    "region": "region_name",
    "profile": "profile_name",
}


_VARIABLES = {
    "endpoint_url": ("AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3"),
    "access_key_id": ("AWS_ACCESS_KEY_ID",),
    "secret_access_key": ("AWS_SECRET_ACCESS_KEY",),
    "session_token": ("AWS_SESSION_TOKEN",),
    "region": ("AWS_REGION", "AWS_DEFAULT_REGION"),
    "profile": ("AWS_PROFILE",),
    "ca_bundle": ("AWS_CA_BUNDLE",),
}


class S3Backend(Backend):
    option_names = (
        *_CLIENT_OPTIONS,
        *_WRITE_OPTIONS,
        "addressing_style",
        "ca_bundle",
        "requester_pays",
    )
    delete_batch = 1000

    def __init__(self, target: Target, config: Config, meter: Meter) -> None:
        super().__init__(target, config, meter)
        bucket, self._prefix = target.bucket_and_prefix()
        options = target.options
        self._common = {"Bucket": bucket}
        if FLAG.parse(options.get("requester_pays", "false")):
            self._common["RequestPayer"] = "requester"
        self._on_write = {name: options[o] for o, name in _WRITE_OPTIONS.items() if o in options}
        if "sse_kms_key_id" in options:  # S3 refuses a key that comes without its scheme.
            self._on_write.setdefault("ServerSideEncryption", "aws:kms")
        try:
            self._client = self._make_client()
        except (boto_errors.BotoCoreError, ValueError) as error:
            raise UsageError(redact(f"cannot set up the S3 client: {error}")) from error

    def _make_client(self) -> Any:
        options = self.target.options
        # A signed or checksummed payload is hashed on the client, which then limits the rate.
        # Every load is verified byte for byte in any case.
        s3_settings: dict[str, object] = {"payload_signing_enabled": False}
        if "addressing_style" in options:
            s3_settings["addressing_style"] = options["addressing_style"].lower()
        for name in SECRET_VARIABLES:  # A file with Windows line ends leaves one in each value.
            if name in os.environ:
                os.environ[name] = os.environ[name].strip()
        core = botocore.session.get_session()
        # All ranks of a host ask its metadata service at once, and by default get one try.
        tries = "metadata_service_num_attempts"
        core.set_config_variable(tries, max(core.get_config_variable(tries), 3))
        session = boto3.Session(
            botocore_session=core,
            **{name: options[o].strip() for o, name in _CLIENT_OPTIONS.items() if o in options},
        )
        client = session.client(
            "s3",
            endpoint_url=self.target.endpoint_url,
            verify=options.get("ca_bundle"),
            config=botocore.config.Config(
                max_pool_connections=self.config.concurrency + 2,
                retries={"mode": "standard", "total_max_attempts": 1},
                connect_timeout=self.timeouts_s[0],
                read_timeout=self.timeouts_s[1],
                request_checksum_calculation="when_required",
                response_checksum_validation="when_required",
                parameter_validation=False,
                tcp_keepalive=True,
                # The default one is put together anew, twice, for every request.
                user_agent=f"ckptbench/{__version__}",
                s3=s3_settings,
            ),
        )
        # Waiting for "100 Continue" costs every upload a round trip.
        client.meta.events.unregister("before-call.s3", botocore.handlers.add_expect_header)
        client.meta.events.register("before-parse.s3.GetObject", _drop_date)
        if not self._common["Bucket"].endswith(_DIRECTORY_BUCKETS):
            client.meta.events.register("before-call.s3.DeleteObjects", _add_content_md5)
        return client

    def call(self, method: str, key: str | None = None, **arguments: object) -> Any:
        if key is not None:
            arguments["Key"] = self._prefix + key
        return getattr(self._client, method)(**self._common, **arguments)

    def body(self, data: memoryview) -> bytes | SocketBody:
        return bytes(data) if len(data) <= _INLINE_BYTES else SocketBody(data, self.meter.advance)

    def share_access(self) -> None:
        given = self.target.options | {"endpoint_url": self.target.endpoint_url or ""}
        if "access_key_id" in given or "profile" in given:
            for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN"):
                os.environ.pop(name, None)
        for option, names in _VARIABLES.items():
            os.environ.update(
                dict.fromkeys(names if given.get(option) else (), given.get(option, ""))
            )

    def describe(self) -> StorageInfo:
        return StorageInfo(endpoint=redact(self._client.meta.endpoint_url))

    def put(self, key: str, data: memoryview) -> None:
        def send() -> None:
            self.call("put_object", key, Body=self.body(data), **self._on_write)

        self.request("put", key, send, len(data))

    def begin(self, key: str, size_bytes: int | None) -> Upload:
        create = partial(self.call, "create_multipart_upload", key, **self._on_write)
        return _Multipart(self, key, self.request("begin", key, create)["UploadId"])

    def get(self, key: str, offset: int, into: memoryview) -> None:
        def receive() -> None:
            answer = self.call("get_object", key, Range=f"bytes={offset}-{offset + len(into) - 1}")
            body = answer["Body"]
            try:
                fill_from(body, answer.get("ContentLength"), offset, into, self.meter.advance)
            except BaseException:
                body.close()
                raise

        self.request("get", key, receive, len(into))

    def size(self, key: str) -> int:
        return int(
            self.request("head", key, partial(self.call, "head_object", key))["ContentLength"]
        )

    def listing(self, folder: str) -> dict[str, int]:
        return {
            entry["Key"].removeprefix(self._prefix): entry["Size"]
            for page in self._pages(folder)
            for entry in page.get("Contents", ())
        }

    def folders(self, folder: str) -> list[str]:
        return sorted(
            entry["Prefix"].split("/")[-2]
            for page in self._pages(folder, Delimiter="/")
            for entry in page.get("CommonPrefixes", ())
        )

    def delete(self, keys: Sequence[str]) -> None:
        def send() -> None:
            objects = [{"Key": self._prefix + key} for key in keys]
            answer = self.call("delete_objects", Delete={"Objects": objects, "Quiet": True})
            for error in answer.get("Errors", ()):
                if error.get("Code") != "NoSuchKey":
                    raise self._classify_answer({"Error": error | {"Message": error.get("Key")}})

        self.request("delete", keys[0], send)

    def abort_uploads(self, folder: str) -> int:
        prefix = self._folder_prefix(folder)
        uploads = list(self._uploads(prefix))
        if not uploads and ".amazonaws.com" not in self._client.meta.endpoint_url:
            # MinIO takes only a whole key, or nothing, as the prefix.
            with suppress(RejectedError):
                uploads = [u for u in self._uploads("") if u["Key"].startswith(prefix)]
        for upload in uploads:
            _Multipart(self, upload["Key"].removeprefix(self._prefix), upload["UploadId"]).abort()
        return len(uploads)

    def classify(self, error: Exception) -> StorageError | None:
        if isinstance(error, boto_errors.ClientError):
            return self._classify_answer(error.response)
        if isinstance(error, boto_errors.NoCredentialsError):
            return RejectedError("no credentials were found; set AWS_PROFILE or AWS_ACCESS_KEY_ID")
        if isinstance(error, boto_errors.SSLError) and "CERTIFICATE_VERIFY_FAILED" in str(error):
            return RejectedError(f"{error}; name a private CA in AWS_CA_BUNDLE")
        broken_link = (
            boto_errors.ConnectionError,
            boto_errors.CredentialRetrievalError,
            boto_errors.HTTPClientError,
            boto_errors.IncompleteReadError,
            botocore.parsers.ResponseParserError,
            urllib3.exceptions.HTTPError,
            ConnectionError,
        )
        if isinstance(error, broken_link):
            lost = isinstance(error, boto_errors.ConnectionError | boto_errors.ReadTimeoutError)
            return (UnreachableError if lost else TransientError)(str(error))
        return RejectedError(str(error)) if isinstance(error, boto_errors.BotoCoreError) else None

    def _classify_answer(self, response: dict[str, Any]) -> StorageError:
        code = response.get("Error", {}).get("Code", "")
        status = response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0)
        reason = f"{code}: {response.get('Error', {}).get('Message', '')}".rstrip(": .")
        if code == "NoSuchBucket":
            return RejectedError(f"the bucket '{self._common['Bucket']}' does not exist")
        if code in _BAD_CREDENTIALS:
            return RejectedError(f"the store refused the credentials ({reason})")
        if status in (404, 416):
            return MissingError("the file ends too early" if status == 416 else reason)
        if code in _BUSY_CODES or status in (429, 503):
            return ThrottledError(reason)
        if code in _TRANSIENT_CODES or status in (408, 500, 502, 504):
            return TransientError(reason)
        return RejectedError(reason)

    def _folder_prefix(self, folder: str) -> str:
        return f"{self._prefix}{folder}/" if folder else self._prefix

    def _pages(self, folder: str, **arguments: str) -> Iterator[dict[str, Any]]:
        arguments["Prefix"] = self._folder_prefix(folder)
        while True:
            page = self.request("list", folder, lambda: self.call("list_objects_v2", **arguments))
            yield page
            if not page.get("IsTruncated"):
                return
            arguments["ContinuationToken"] = page["NextContinuationToken"]

    def _uploads(self, prefix: str) -> Iterator[dict[str, str]]:
        arguments = {"Prefix": prefix}
        while True:
            page = self.request(
                "list", "", lambda: self.call("list_multipart_uploads", **arguments)
            )
            yield from page.get("Uploads", ())
            if not page.get("IsTruncated"):
                return
            arguments["KeyMarker"] = page["NextKeyMarker"]
            if "NextUploadIdMarker" in page:  # A directory bucket has none.
                arguments["UploadIdMarker"] = page["NextUploadIdMarker"]


class _Multipart(Upload):
    def __init__(self, backend: S3Backend, key: str, upload_id: str) -> None:
        self._backend, self._key = backend, key
        self._call = partial(backend.call, key=key, UploadId=upload_id)
        self._parts: dict[int, tuple[str, int]] = {}

    def put(self, index: int, offset: int, data: memoryview) -> None:
        def send() -> Any:
            return self._call("upload_part", PartNumber=index + 1, Body=self._backend.body(data))

        answer = self._backend.request("put", self._key, send, len(data))
        self._parts[index + 1] = answer["ETag"], len(data)

    def finish(self) -> Sequence[str]:
        parts = [{"PartNumber": n, "ETag": tag} for n, (tag, _) in sorted(self._parts.items())]
        complete = partial(
            self._call, "complete_multipart_upload", MultipartUpload={"Parts": parts}
        )
        try:
            self._backend.request("complete", self._key, complete)
        except MissingError:
            # The answer to an attempt that succeeded may have been lost.
            if self._backend.size(self._key) != sum(size for _, size in self._parts.values()):
                raise
        return ()

    def abort(self) -> None:
        with suppress(MissingError):
            self._backend.request("abort", self._key, partial(self._call, "abort_multipart_upload"))


def _add_content_md5(params: dict[str, Any], **_: object) -> None:
    """Add an MD5 to a delete. boto3 sends only a CRC, which many compatible stores refuse."""
    digest = hashlib.md5(params["body"], usedforsecurity=False).digest()
    params["headers"]["Content-MD5"] = base64.b64encode(digest).decode()


def _drop_date(response_dict: dict[str, Any], **_: object) -> None:
    """Drop an answer's date. Nothing uses it, and parsing it slows a small read."""
    response_dict["headers"].pop("Last-Modified", None)
