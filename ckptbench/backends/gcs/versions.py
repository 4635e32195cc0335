"""The noncurrent generations in a GCS bucket, and its soft delete, which nobody can purge."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import Any
from urllib.parse import quote

from ckptbench.backends.base import Backend
from ckptbench.backends.versions import OldVersion, Versions
from ckptbench.errors import MissingError, RejectedError
from ckptbench.units import format_duration


class GcsVersions(Versions):
    def __init__(self, backend: Backend, send: Callable[..., Any]) -> None:
        """`send` takes a method, a path of the JSON API and a query."""
        self._backend, self._send = backend, send
        bucket, self._prefix = backend.target.bucket_and_prefix()
        self._bucket_path = f"storage/v1/b/{bucket}"

    def listing(self, folder: str) -> list[OldVersion]:
        return [
            OldVersion(
                item["name"].removeprefix(self._prefix), item["generation"], int(item["size"])
            )
            for page in self._pages(prefix=f"{self._prefix}{folder}/", versions="true")
            for item in page.get("items", ())
            if "timeDeleted" in item
        ]

    def folders(self) -> list[str]:
        pages = self._pages(prefix=self._prefix, delimiter="/", versions="true")
        return [prefix.split("/")[-2] for page in pages for prefix in page.get("prefixes", ())]

    def read(self, version: OldVersion) -> bytes:
        query = {"generation": version.id, "alt": "media"}
        ask = partial(self._send, "GET", f"download/{self._path_of(version)}", query)
        return bytes(self._backend.request("get", version.key, ask).content)

    def delete(self, versions: Sequence[OldVersion]) -> None:
        for version in versions:
            ask = partial(self._send, "DELETE", self._path_of(version), {"generation": version.id})
            with suppress(MissingError):
                self._backend.request("delete", version.key, ask)

    def try_delete(self, key: str) -> str | None:
        self._backend.delete([key])
        try:
            bucket = self._get(self._bucket_path)
        except (RejectedError, MissingError):  # The role of an object user may not ask.
            return "it has soft delete" if self._is_soft_deleted(key) else None
        seconds = int(bucket.get("softDeletePolicy", {}).get("retentionDurationSeconds", 0))
        return f"it has soft delete, for {format_duration(seconds)}" if seconds else None

    def _is_soft_deleted(self, key: str) -> bool:
        """Look for a deleted file. A bucket without soft delete refuses the question."""
        try:
            pages = list(self._pages(prefix=self._prefix + key, softDeleted="true"))
        except RejectedError:
            return False
        return any(page.get("items") for page in pages)

    def _path_of(self, version: OldVersion) -> str:
        return f"{self._bucket_path}/o/{quote(self._prefix + version.key, safe='')}"

    def _get(self, path: str, **query: str) -> Any:
        return self._backend.request("list", "", lambda: self._send("GET", path, query).json())

    def _pages(self, **query: str) -> Iterator[dict[str, Any]]:
        while True:
            page = self._get(f"{self._bucket_path}/o", **query)
            yield page
            if not page.get("nextPageToken"):
                return
            query["pageToken"] = page["nextPageToken"]
