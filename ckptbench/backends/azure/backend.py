"""Azure Blob Storage: parallel block uploads, and ranged reads."""

import ssl
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cached_property, partial
from typing import Any

from azure.core import exceptions as azure_errors
from azure.storage.blob import BlobBlock, BlobPrefix

from ckptbench.analysis.schema import StorageInfo
from ckptbench.backends.azure.account import OPTION_NAMES, account_of, container_of
from ckptbench.backends.azure.blocks import Blocks
from ckptbench.backends.azure.versions import AzureVersions
from ckptbench.backends.base import Backend, Upload, copy_range
from ckptbench.backends.http.bodies import ViewReader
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


class AzureBackend(Backend):
    option_names = OPTION_NAMES
    max_parts = 50_000
    longer_last_part = True

    def __init__(self, target: Target, config: TransferSettings, meter: Meter) -> None:
        super().__init__(target, config, meter)
        self.prefix = target.bucket_and_prefix()[1]
        self.account = account_of(target)
        self.container = container_of(self, self.account)
        self.versions = AzureVersions(self, self.prefix, self.blob, self.entries)

    def blob(self, key: str) -> Any:
        return self.container.get_blob_client(self.prefix + key)

    def describe(self) -> StorageInfo:
        return StorageInfo(endpoint=redact(self.account.url))

    def put(self, key: str, data: memoryview) -> None:
        send = partial(self.blob(key).upload_blob, bytes(data), overwrite=True)
        self.request("put", key, send, len(data))

    def begin(self, key: str, size_bytes: int | None) -> Upload:
        return Blocks(self, self.stage, key)

    def stage(self, key: str, block_id: str, data: memoryview) -> None:
        def send() -> None:
            self.blob(key).stage_block(block_id, ViewReader(data, self.meter.advance), len(data))

        self.request("put", key, send, len(data))

    def commit(self, key: str, block_ids: Sequence[str]) -> None:
        """It names each block's latest version, so it is safe to repeat."""
        blocks = list(map(BlobBlock, block_ids))
        self.request("complete", key, partial(self.blob(key).commit_block_list, blocks))

    def discard_blocks(self, key: str) -> None:
        """Azure has no abort. A commit drops the blocks that it does not name."""
        self.request("abort", key, partial(self.blob(key).commit_block_list, []))
        self.delete([key])

    def get(self, key: str, offset: int, into: memoryview) -> None:
        answers = 0

        def check(answer: Any) -> None:
            nonlocal answers
            if (answers := answers + 1) > 1:  # The SDK repeats a read whose body broke off.
                self.meter.record_retry("get", len(into))
            if answer.http_response.status_code < 300:
                check_range(answer.http_response.headers.get("Content-Range"), offset, len(into))

        def receive() -> None:
            nonlocal answers
            answers = 0
            how = {"raw_response_hook": check, "decompress": False}
            data = self.blob(key).download_blob(offset, len(into), **how).readall()
            copy_range(data, offset, into)

        self.request("get", key, receive, len(into))

    def size(self, key: str) -> int:
        properties = self.request("head", key, self.blob(key).get_blob_properties)
        if _is_a_folder(properties):
            raise MissingError(f"{self.url(key)} is a folder")
        return int(properties.size)

    def listing(self, folder: str) -> dict[str, int]:
        return {key: file.size_bytes for key, file in self.dated_listing(folder).items()}

    def dated_listing(self, folder: str) -> dict[str, FileStatus]:
        return {
            self._key_of(blob): FileStatus(int(blob.size), blob.last_modified.timestamp())
            for blob in self.entries(_below(folder), include=["metadata"])
            if not _is_a_folder(blob)
        }

    def folders(self, folder: str) -> list[str]:
        found = self.entries(_below(folder), delimiter="/")
        return sorted({each.name.split("/")[-2] for each in found if isinstance(each, BlobPrefix)})

    def delete(self, keys: Sequence[str]) -> None:
        for key in keys:
            with suppress(MissingError):
                self.request("delete", key, self.blob(key).delete_blob)

    def prune(self, folder: str) -> None:
        if self._has_real_folders:
            blobs = self.entries(_below(folder), include=["metadata"])
            inner = [self._key_of(blob) for blob in blobs if _is_a_folder(blob)]
            for key in sorted([folder, *inner], reverse=True):
                with suppress(RejectedError):  # It is not empty.
                    self.delete([key])

    def open_uploads(self, folder: str) -> dict[str, float]:
        """A blob with only uncommitted blocks is listed on request, and has no size."""
        every = self.entries(_below(folder), include=["uncommittedblobs"])
        empty = {self._key_of(blob): blob.creation_time for blob in every if not blob.size}
        committed = {self._key_of(blob) for blob in self.entries(_below(folder))} if empty else ()
        return {
            key: at.timestamp() if at else 0 for key, at in empty.items() if key not in committed
        }

    def abort_uploads(self, folder: str) -> int:
        keys = self.open_uploads(folder)
        for key in keys:
            self.discard_blocks(key)
        return len(keys)

    def entries(self, start: str, **how: Any) -> Iterator[Any]:
        """List the blobs whose keys start so, with one request for each page."""
        lister: Any = self.container.walk_blobs if "delimiter" in how else self.container.list_blobs

        def fetch(token: str | None) -> tuple[list[Any], str | None]:
            pages = lister(name_starts_with=self.prefix + start or None, **how).by_page(token)
            return list(next(pages, ())), pages.continuation_token

        token = None
        while True:
            try:
                page, token = self.request("list", start.rstrip("/"), partial(fetch, token))
            except RejectedError as error:
                # A hierarchical namespace refuses a prefix that leads through a file.
                path = (self.prefix + start).rstrip("/")
                if error.status in (400, 409) and path and self._is_a_file(path):
                    return
                raise
            yield from page
            if not token:
                return

    def classify(self, error: Exception) -> StorageError | None:
        if is_caused_by(error, ssl.SSLCertVerificationError):
            return RejectedError(f"{error}; name a private CA in --storage-option ca_bundle=FILE")
        status = getattr(error, "status_code", None)
        reason = " ".join(redact(str(error)).split())[:300]
        if isinstance(error, azure_errors.HttpResponseError) and status and status >= 300:
            code = getattr(error, "error_code", None) or ""
            return self.error_of(status, getattr(code, "value", code))
        if isinstance(error, azure_errors.ClientAuthenticationError):
            return RejectedError(f"no usable Azure credentials: {reason}")
        if isinstance(error, azure_errors.ServiceRequestError | azure_errors.ServiceResponseError):
            return UnreachableError(reason)
        return TransientError(reason) if isinstance(error, azure_errors.AzureError) else None

    def error_of(self, status: int, code: str) -> StorageError:
        """An answer's own text may quote the string that was signed, so only its code is told."""
        if code == "ContainerNotFound":
            return RejectedError(f"the container '{self.container.container_name}' does not exist")
        return error_for(status, code, "not found" if status == 404 else f"HTTP {status} {code}")

    @cached_property
    def _has_real_folders(self) -> bool:
        """With a hierarchical namespace, a folder is an empty blob that outlasts its files."""
        with suppress(RejectedError, MissingError):
            about = self.request("head", "", self.container.get_account_information)
            return bool(about.get("is_hns_enabled"))
        return False

    def _is_a_file(self, path: str) -> bool:
        return bool(self.request("head", "", self.container.get_blob_client(path).exists))

    def _key_of(self, blob: Any) -> str:
        return str(blob.name).removeprefix(self.prefix)


def _below(folder: str) -> str:
    return f"{folder}/" if folder else ""


def _is_a_folder(blob: Any) -> bool:
    marks = {name.lower(): value.lower() for name, value in (blob.metadata or {}).items() if value}
    return marks.get("hdi_isfolder") == "true"
