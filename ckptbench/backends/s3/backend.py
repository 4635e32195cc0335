"""S3 and compatible stores, on boto3: multipart uploads from memory and ranged reads into it."""

import re
import ssl
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import botocore.exceptions as boto_errors
import botocore.parsers
import urllib3.exceptions

from ckptbench.analysis.schema import StorageInfo
from ckptbench.backends.base import Backend, Upload
from ckptbench.backends.http.bodies import SocketBody, fill_from
from ckptbench.backends.http.ranges import check_range
from ckptbench.backends.http.spreading import Endpoints
from ckptbench.backends.http.statuses import error_for
from ckptbench.backends.meter import Meter
from ckptbench.backends.s3.client import SESSION_OPTIONS, new_client, new_session
from ckptbench.backends.s3.variables import share_access
from ckptbench.backends.s3.versions import Objects, S3Versions
from ckptbench.errors import (
    MissingError,
    RejectedError,
    StorageError,
    TransientError,
    UnreachableError,
    UsageError,
    is_caused_by,
)
from ckptbench.options.values import FLAG
from ckptbench.planning.targets import Target
from ckptbench.redaction import redact
from ckptbench.specs.storesettings import TransferSettings
from ckptbench.units import KIB
from ckptbench.workloads.listing import FileStatus

# Up to here a copy is cheaper than a stream: headers and body then leave in one packet.
_INLINE_BYTES = 64 * KIB
# How a store with no DeleteObjects, such as GCS's S3 API, answers one.
_UNKNOWN_REQUEST = (400, 404, 405, 501)
_WRITE_OPTIONS = {
    "sse": "ServerSideEncryption",
    "sse_kms_key_id": "SSEKMSKeyId",
    "storage_class": "StorageClass",
}


class S3Backend(Backend):
    option_names = (
        *SESSION_OPTIONS,
        *_WRITE_OPTIONS,
        "addressing_style",
        "ca_bundle",
        "endpoint_urls",
        "requester_pays",
    )
    delete_batch = 1000
    may_list_late = True

    def __init__(self, target: Target, config: TransferSettings, meter: Meter) -> None:
        super().__init__(target, config, meter)
        self.bucket, self.prefix = target.bucket_and_prefix()
        options = target.options
        self._common = {"Bucket": self.bucket}
        self.requester_pays: bool = FLAG.parse(options.get("requester_pays", "false"))
        if self.requester_pays:
            self._common["RequestPayer"] = "requester"
        self.on_write = {name: options[o] for o, name in _WRITE_OPTIONS.items() if o in options}
        if "sse_kms_key_id" in options:  # S3 refuses a key that comes without its scheme.
            self.on_write.setdefault("ServerSideEncryption", "aws:kms")
        try:
            self.session = new_session(target)
            urls: list[str | None] = [*target.endpoint_urls] or [target.endpoint_url]
            self._client, *others = (new_client(self.session, self, url) for url in urls)
        except (boto_errors.BotoCoreError, ValueError) as error:
            raise UsageError(redact(f"cannot set up the S3 client: {error}")) from error
        clients = {client.meta.endpoint_url: client for client in (self._client, *others)}
        self.endpoints = Endpoints(clients, meter)
        self.versions = S3Versions(self, self.prefix, self.call, self._delete_objects)

    def call(self, method: str, key: str | None = None, **arguments: object) -> Any:
        if key is not None:
            arguments["Key"] = self.prefix + key
        with self.endpoints.one(self.is_passing) as client:
            return getattr(client, method)(**self._common, **arguments)

    def is_passing(self, error: Exception) -> bool:
        failure = error if isinstance(error, StorageError) else self.classify(error)
        return isinstance(failure, TransientError)

    def check_endpoints(self, key: str) -> None:
        for url, client in list(self.endpoints.clients.items()):
            head = partial(client.head_object, **self._common, Key=self.prefix + key)
            try:
                if len(self.endpoints.clients) > 1:
                    self.request("head", key, head)
            except StorageError as error:
                raise UsageError(
                    f"the endpoint {redact(url)} does not show what was just written to "
                    f"{self.target.shown} ({error.reason}); endpoint_urls must all reach one store"
                ) from error

    def bucket_region(self) -> str:
        """Ask for the bucket's region, for a client that follows no redirect to it."""
        if self.is_on_aws:
            with suppress(RejectedError):
                answer = self.request("head", "", partial(self.call, "head_bucket"))
                if region := answer["ResponseMetadata"]["HTTPHeaders"].get("x-amz-bucket-region"):
                    return str(region)
        return str(self._client.meta.region_name).replace("aws-global", "us-east-1")

    @property
    def endpoint_url(self) -> str:
        return str(self._client.meta.endpoint_url)

    @property
    def is_on_aws(self) -> bool:
        """Whether boto3 found no custom endpoint: in our options, a variable or a profile."""
        usual = r"https://s3([.-][a-z]+(-[a-z]+)+-\d)?\.amazonaws\.com"
        return bool(re.fullmatch(usual, self.endpoint_url))

    @property
    def ca_bundle(self) -> str | None:
        """The private CA that boto3 found: in our options, a variable or a profile."""
        verify = self._client._endpoint.http_session._verify
        return verify if isinstance(verify, str) else None

    @property
    def wants_virtual_hosts(self) -> bool:
        """Whether boto3 puts the bucket in the host's name, and not in the path."""
        style = self._client.meta.config.s3.get("addressing_style", "auto")
        return self.is_on_aws if style == "auto" else bool(style == "virtual")

    def abort_upload_of(self, key: str) -> None:
        """Abort what another client has left unfinished of one file."""
        for upload in list(self._uploads(self.prefix + key)):
            if upload["Key"] == self.prefix + key:
                Multipart(self, key, upload["UploadId"]).abort()

    def body(self, data: memoryview) -> bytes | SocketBody:
        return bytes(data) if len(data) <= _INLINE_BYTES else SocketBody(data, self.meter.advance)

    def share_access(self) -> None:
        share_access(self.target)

    def describe(self) -> StorageInfo:
        return StorageInfo(endpoint=",".join(map(redact, self.endpoints.clients)))

    def put(self, key: str, data: memoryview) -> None:
        def send() -> None:
            self.call("put_object", key, Body=self.body(data), **self.on_write)

        self.request("put", key, send, len(data))

    def begin(self, key: str, size_bytes: int | None) -> Upload:
        return Multipart(self, key, self.new_upload_id(key))

    def new_upload_id(self, key: str) -> str:
        create = partial(self.call, "create_multipart_upload", key, **self.on_write)
        return str(self.request("begin", key, create)["UploadId"])

    def get(self, key: str, offset: int, into: memoryview) -> None:
        def receive() -> None:
            wanted = f"bytes={offset}-{offset + len(into) - 1}"
            with self.endpoints.one(self.is_passing) as client:
                answer = client.get_object(**self._common, Key=self.prefix + key, Range=wanted)
                body = answer["Body"]
                try:
                    check_range(answer.get("ContentRange"), offset, len(into))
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
        return {key: file.size_bytes for key, file in self.dated_listing(folder).items()}

    def dated_listing(self, folder: str) -> dict[str, FileStatus]:
        return {
            entry["Key"].removeprefix(self.prefix): FileStatus(
                entry["Size"],
                entry["LastModified"].timestamp() if "LastModified" in entry else None,
            )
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
        self._delete_objects([{"Key": self.prefix + key} for key in keys])

    def _delete_objects(self, objects: Objects) -> None:
        def send() -> None:
            answer = self.call("delete_objects", Delete={"Objects": objects, "Quiet": True})
            for error in answer.get("Errors", ()):
                if error.get("Code") != "NoSuchKey":
                    raise self._classify_answer({"Error": error | {"Message": error.get("Key")}})

        if self.delete_batch > 1:
            try:
                self.request("delete", objects[0]["Key"].removeprefix(self.prefix), send)
                return
            except (RejectedError, MissingError) as error:
                if error.status not in _UNKNOWN_REQUEST:
                    raise
                self.delete_batch = 1
        for each in objects:
            with suppress(MissingError):
                send_one = partial(self.call, "delete_object", **each)
                self.request("delete", each["Key"].removeprefix(self.prefix), send_one)

    def open_uploads(self, folder: str) -> dict[str, float]:
        return {
            upload["Key"].removeprefix(self.prefix): upload["Initiated"].timestamp()
            for upload in self._uploads_below(folder)
        }

    def abort_uploads(self, folder: str) -> int:
        uploads = self._uploads_below(folder)
        for upload in uploads:
            Multipart(self, upload["Key"].removeprefix(self.prefix), upload["UploadId"]).abort()
        return len(uploads)

    def _uploads_below(self, folder: str) -> list[Any]:
        prefix = self._folder_prefix(folder)
        uploads = list(self._uploads(prefix))
        if not uploads and ".amazonaws.com" not in self.endpoint_url:
            # MinIO takes only a whole key, or nothing, as the prefix.
            with suppress(RejectedError):
                uploads = [u for u in self._uploads("") if u["Key"].startswith(prefix)]
        return uploads

    def classify(self, error: Exception) -> StorageError | None:
        if isinstance(error, boto_errors.ClientError):
            return self._classify_answer(error.response)
        if isinstance(error, boto_errors.NoCredentialsError):
            return RejectedError("no credentials were found; set AWS_PROFILE or AWS_ACCESS_KEY_ID")
        if is_caused_by(error, ssl.SSLCertVerificationError):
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
            return UnreachableError(str(error)) if lost else TransientError(str(error))
        return RejectedError(str(error)) if isinstance(error, boto_errors.BotoCoreError) else None

    def _classify_answer(self, response: dict[str, Any]) -> StorageError:
        error = response.get("Error", {})
        status = response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0)
        return self.error_of(status, error.get("Code", ""), error.get("Message", ""))

    def error_of(self, status: int, code: str, message: str) -> StorageError:
        reason = f"{code}: {message}".rstrip(": .")
        if code == "NoSuchBucket":
            return RejectedError(f"the bucket '{self.bucket}' does not exist")
        return error_for(status, code, reason)

    def _folder_prefix(self, folder: str) -> str:
        return f"{self.prefix}{folder}/" if folder else self.prefix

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


class Multipart(Upload):
    def __init__(self, backend: S3Backend, key: str, upload_id: str) -> None:
        self._backend, self._key = backend, key
        self._call = partial(backend.call, key=key, UploadId=upload_id)
        self._parts: dict[int, tuple[str, int]] = {}

    def put(self, index: int, offset: int, data: memoryview) -> None:
        self._parts[index + 1] = self.send_part(index + 1, data), len(data)

    def send_part(self, number: int, data: memoryview) -> str:
        """Returns its ETag."""

        def send() -> Any:
            return self._call("upload_part", PartNumber=number, Body=self._backend.body(data))

        return str(self._backend.request("put", self._key, send, len(data))["ETag"])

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
