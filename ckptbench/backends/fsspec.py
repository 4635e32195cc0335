"""Any file system that fsspec knows, with that library's own defaults and retries."""

import copy
import errno
import io
import json
import posixpath
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

import fsspec

from ckptbench.analysis.schema import StorageInfo
from ckptbench.backends.base import Backend, Upload, copy_range
from ckptbench.backends.http.fsspec_ranges import add_range_check
from ckptbench.backends.http.statuses import error_for
from ckptbench.backends.meter import Meter
from ckptbench.backends.s3.versions import Objects, S3Versions
from ckptbench.errors import (
    MissingError,
    RejectedError,
    StorageError,
    ThrottledError,
    TransientError,
    UnreachableError,
    UsageError,
)
from ckptbench.planning.targets import Target
from ckptbench.redaction import SECRET_NAME, redact
from ckptbench.specs.storesettings import TransferSettings

T = TypeVar("T")

# They have no folders, and a write is durable once it is acknowledged.
_OBJECT_STORES = {"s3", "s3a", "gs", "gcs", "abfs", "abfss", "az", "oss", "oci"}
_BUGS = (AssertionError, AttributeError, NameError)
# The base classes of a lost connection, in Python, aiohttp and botocore.
_NO_ANSWER = {"ConnectionError", "TimeoutError", "ClientConnectionError", "HTTPClientError"}


class FsspecBackend(Backend):
    option_names = None
    ordered_parts = True

    def __init__(self, target: Target, config: TransferSettings, meter: Meter) -> None:
        super().__init__(target, config, meter)
        scheme, found, _ = target.place.partition("://")
        self._protocol = scheme.lower() if found else "file"
        self._flat = self.may_list_late = self._protocol in _OBJECT_STORES
        if "memory" in self._protocol.split("::"):
            raise UsageError("memory:// lives inside one process, so the ranks cannot share it")
        options: dict[str, Any] = {"use_listings_cache": False, "skip_instance_cache": True}
        if target.endpoint_url:
            options["endpoint_url"] = target.endpoint_url
        self._options = options | _nested(target.options)
        try:
            self.fs, root = fsspec.core.url_to_fs(target.place, **self._options)
        except Exception as error:
            raise UsageError(redact(f"fsspec cannot open {target.shown}: {error}")) from error
        add_range_check(self.fs)
        self._root = str(root).rstrip("/")
        if self._protocol in ("s3", "s3a"):
            prefix = f"{self._root}/".partition("/")[2]
            self.versions = S3Versions(self, prefix, self._call_s3, self._delete_versions)

    def _call_s3(self, method: str, **arguments: str) -> Any:
        bucket = self._root.partition("/")[0]
        if method == "get_object":  # s3fs would give a body that only its own loop can read.
            path = f"{bucket}/{arguments['Key']}?versionId={arguments['VersionId']}"
            aware = type(self.fs)(**self._options | {"version_aware": True})
            return {"Body": io.BytesIO(aware.cat_file(path))}
        return self.fs.call_s3(method, Bucket=bucket, **arguments)

    def _delete_versions(self, objects: Objects) -> None:
        for each in objects:
            self.request("delete", "", partial(self._call_s3, "delete_object", **each))

    def path(self, key: str) -> str:
        assert not key.startswith("/") and ".." not in key.split("/"), key
        return f"{self._root}/{key}" if key else self._root

    def share_access(self) -> None:
        protocols = self.fs.protocol
        if isinstance(protocols, str):
            protocols = [protocols]
        for protocol in protocols:
            fsspec.config.conf.setdefault(protocol, {}).update(self._options)
        if self.target.endpoint_url:
            from ckptbench.backends.s3.variables import share_endpoint

            share_endpoint(self.target.endpoint_url)

    def describe(self) -> StorageInfo:
        return StorageInfo(
            filesystem=f"fsspec {self._protocol}",
            endpoint=self.target.endpoint_url and redact(self.target.endpoint_url),
            durability="acknowledged" if self._flat else "unknown",
            cache="none" if self._flat else "uncontrolled",
        )

    def put(self, key: str, data: memoryview) -> None:
        write = partial(self.fs.pipe_file, self.path(key), bytes(data))
        self.request("put", key, partial(self.in_folder, key, write), len(data))

    def begin(self, key: str, size_bytes: int | None) -> Upload:
        least = -(-(size_bytes or 0) // (self.max_parts - 1))
        block = {"block_size": max(self.config.part_size_bytes, least)} if self._flat else {}
        opening = partial(self.fs.open, self.path(key), "wb", **block)
        return _OpenFile(
            self, key, self.request("begin", key, partial(self.in_folder, key, opening))
        )

    def get(self, key: str, offset: int, into: memoryview) -> None:
        def receive() -> None:
            try:
                data = self.fs.cat_file(self.path(key), start=offset, end=offset + len(into))
            except OSError:
                if self.fs.size(self.path(key)) > offset:
                    raise
                data = b""
            copy_range(data, offset, into)

        self.request("get", key, receive, len(into))

    def size(self, key: str) -> int:
        return int(self.request("head", key, partial(self.fs.size, self.path(key))))

    def listing(self, folder: str) -> dict[str, int]:
        found = self._list(folder, partial(self.fs.find, self.path(folder), detail=True))
        below = self.path(folder).lstrip("/") + "/"
        return {
            posixpath.join(folder, name.lstrip("/").removeprefix(below)): int(info["size"])
            for name, info in dict(found).items()
            if name.lstrip("/").startswith(below) and info["type"] != "directory"
        }

    def folders(self, folder: str) -> list[str]:
        entries = self._list(folder, partial(self.fs.ls, self.path(folder), detail=True))
        inside = (e for e in entries if e["type"] == "directory" and not e.get("islink"))
        return sorted(posixpath.basename(entry["name"].rstrip("/")) for entry in inside)

    def delete(self, keys: Sequence[str]) -> None:
        for key in keys:
            with suppress(MissingError):
                self.request("delete", key, partial(self.fs.rm_file, self.path(key)))

    def publish(self, key: str, data: memoryview) -> None:
        self.put(key if self._flat else f"{key}.tmp", data)
        if not self._flat:
            self.request(
                "rename", key, partial(self.fs.mv, self.path(f"{key}.tmp"), self.path(key))
            )

    def make_folder(self, folder: str) -> None:
        if not folder:
            self._check_root()
        if not self._flat:
            make = partial(self.fs.makedirs, self.path(folder), exist_ok=True)
            self.request("create", folder, make)

    def _check_root(self) -> None:
        """The target's parent must exist, since `makedirs` alone would create a bucket."""
        if self._flat:
            bucket = self._root.partition("/")[0]
            missing = "" if self.request("head", "", partial(self.fs.exists, bucket)) else bucket
        else:
            places = self._root, posixpath.dirname(self._root)
            there = self.request("head", "", lambda: any(p and self.fs.isdir(p) for p in places))
            missing = "" if there else self._root
        if missing:
            kind = "bucket" if self._flat else "folder"
            raise RejectedError(f"the {kind} '{missing}' does not exist, or cannot be read")

    def prune(self, folder: str) -> None:
        if not self._flat:
            for name in self.folders(folder):
                self.prune(f"{folder}/{name}")
            with suppress(StorageError):
                self.request("delete", folder, partial(self.fs.rmdir, self.path(folder)))

    def abort_uploads(self, folder: str) -> int:
        return self.abort_uploads_at(f"{self.path(folder)}/")

    def abort_uploads_at(self, path: str) -> int:
        """Abort the uploads of one file, or of all below a path that ends in a slash."""
        if self._protocol not in ("s3", "s3a"):
            return 0
        bucket, _, key = path.partition("/")
        found = self.request("list", "", partial(self.fs.list_multipart_uploads, bucket))
        if key.endswith("/") or not key:
            uploads = [upload for upload in found if upload["Key"].startswith(key)]
        else:
            uploads = [upload for upload in found if upload["Key"] == key]
        for upload in uploads:
            named = {"Bucket": bucket, "Key": upload["Key"], "UploadId": upload["UploadId"]}
            with suppress(MissingError):
                self.request(
                    "abort", "", partial(self.fs.call_s3, "abort_multipart_upload", **named)
                )
        return len(uploads)

    def classify(self, error: Exception) -> StorageError | None:
        return translated(error, is_object_store=self._flat)

    def in_folder(self, key: str, write: Callable[[], T]) -> T:
        try:
            return write()
        except OSError:
            if self._flat or not self.fs.isdir(self._root):
                raise
            self.fs.makedirs(posixpath.dirname(self.path(key)), exist_ok=True)
            return write()

    def _list(self, folder: str, call: Callable[[], Any]) -> Any:
        try:
            return self.request("list", folder, call)
        except MissingError:
            return []


def translated(error: Exception, *, is_object_store: bool) -> StorageError | None:
    """Translate any file system's error. fsspec has tried again, but only for some seconds."""
    if isinstance(error, _BUGS):
        return None
    if isinstance(error, FileNotFoundError):
        return MissingError("not found")
    if isinstance(error, TypeError):
        return RejectedError(f"{error}; is a --storage-option misspelt?")
    if _NO_ANSWER & {kind.__name__ for kind in type(error).__mro__}:
        return UnreachableError(str(error) or type(error).__name__)
    if isinstance(answered := _answer_behind(error), TransientError):
        return answered
    if is_object_store and isinstance(error, OSError) and error.errno == errno.EBUSY:
        return ThrottledError(str(error))
    reason = str(error) or type(error).__name__
    is_unsupported = isinstance(error, OSError) and error.errno == errno.ENOSYS
    is_denied = isinstance(error, PermissionError) or "Credentials" in type(error).__name__
    return RejectedError(reason) if is_unsupported or is_denied else StorageError(reason)


def _answer_behind(error: Exception) -> StorageError | None:
    """Find the HTTP answer that s3fs, through botocore, or gcsfs has made an error of."""
    response = getattr(error.__cause__ or error, "response", None)
    if isinstance(response, dict) and "ResponseMetadata" in response:
        status = response["ResponseMetadata"].get("HTTPStatusCode", 0)
        return error_for(status, response.get("Error", {}).get("Code", ""), str(error))
    status = getattr(error, "code", None)
    return error_for(status, "", str(error)) if isinstance(status, int) else None


class _OpenFile(Upload):
    def __init__(self, backend: FsspecBackend, key: str, file: Any) -> None:
        self._backend, self._key, self._file = backend, key, file
        # To write a part again would add it twice, so after a failure the whole file starts again.
        self._once = copy.copy(backend)
        self._once.attempts = 1

    def put(self, index: int, offset: int, data: memoryview) -> None:
        self._once.request("put", self._key, partial(self._file.write, data), len(data))

    def finish(self) -> Sequence[str]:
        self._once.request("complete", self._key, self._file.close)
        return ()

    def abort(self) -> None:
        with suppress(Exception):
            self._file.discard()
        with suppress(Exception):
            self._file.closed = True  # Or its finaliser would commit what it has.
        self._backend.delete([self._key])
        self._backend.abort_uploads_at(self._backend.path(self._key))


def _nested(options: dict[str, str]) -> dict[str, Any]:
    """Nest dotted options, so `a.b=c` is `{"a": {"b": "c"}}`. Values but secrets may be JSON."""
    tree: dict[str, Any] = {}
    for name, text in options.items():
        *above, last = name.split(".")
        value = {"true": True, "false": False}.get(text.lower(), text)
        if not SECRET_NAME.search(last) or text.startswith("{"):
            with suppress(ValueError):
                value = json.loads(text)
        branch = tree
        for part in above:
            branch = branch.setdefault(part, {})
        branch[last] = value
    return tree
