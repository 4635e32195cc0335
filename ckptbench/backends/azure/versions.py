"""The previous versions in an Azure container, and its soft delete, which nobody can purge."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from ckptbench.backends.base import Backend
from ckptbench.backends.versions import OldVersion, Versions
from ckptbench.errors import MissingError, RejectedError


class AzureVersions(Versions):
    def __init__(
        self,
        backend: Backend,
        prefix: str,
        blob: Callable[[str], Any],
        entries: Callable[..., Iterator[Any]],
    ) -> None:
        """`blob` and `entries` are those of `AzureBackend`."""
        self._backend, self._prefix, self._blob, self._entries = backend, prefix, blob, entries

    def listing(self, folder: str) -> list[OldVersion]:
        return [
            OldVersion(blob.name.removeprefix(self._prefix), blob.version_id, int(blob.size))
            for blob in self._entries(f"{folder}/", include=["versions"])
            if blob.version_id and not blob.is_current_version
        ]

    def folders(self) -> list[str]:
        found = self._entries("", delimiter="/", include=["versions"])
        return [each.name.split("/")[-2] for each in found if each.name.endswith("/")]

    def read(self, version: OldVersion) -> bytes:
        download = partial(self._blob(version.key).download_blob, version_id=version.id)
        return bytes(self._backend.request("get", version.key, lambda: download().readall()))

    def delete(self, versions: Sequence[OldVersion]) -> None:
        for version in versions:
            delete = partial(self._blob(version.key).delete_blob, version_id=version.id)
            with suppress(MissingError):
                self._backend.request("delete", version.key, delete)

    def try_delete(self, key: str) -> str | None:
        properties = self._backend.request("head", key, self._blob(key).get_blob_properties)
        self._backend.delete([key])
        self.may_exist = properties.version_id is not None
        if self.may_exist:
            try:
                self.delete([OldVersion(key, properties.version_id, properties.size)])
            except RejectedError as error:
                return (
                    f"it has versioning, and refuses to delete previous versions ({error.reason}); "
                    "that takes the role Storage Blob Data Owner, or a SAS with the permission x"
                )
        include = ["deleted", "versions"] if self.may_exist else ["deleted"]
        with suppress(RejectedError):
            for blob in self._entries(key, include=include):
                days = blob.remaining_retention_days
                return "it has soft delete" + f", for about {days} more days" * bool(days)
        return None
