"""The old versions and delete markers in an S3 bucket, through boto3 or s3fs."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from posixpath import dirname
from typing import Any

from ckptbench.backends.base import Backend
from ckptbench.backends.versions import OldVersion, Versions
from ckptbench.errors import RejectedError

Objects = list[dict[str, str]]
"""Each with its `Key` and its `VersionId`."""


class S3Versions(Versions):
    delete_batch = 1000

    def __init__(
        self,
        backend: Backend,
        prefix: str,
        call: Callable[..., Any],
        delete: Callable[[Objects], None],
    ) -> None:
        """`call` takes the name of one of boto3's methods, and its arguments but the bucket."""
        self._backend, self._prefix = backend, prefix
        self._call, self._delete = call, delete

    def listing(self, folder: str) -> list[OldVersion]:
        found = []
        for page in self._pages(Prefix=f"{self._prefix}{folder}/"):
            old = [entry for entry in page.get("Versions", ()) if not entry["IsLatest"]]
            for entry in (*old, *page.get("DeleteMarkers", ())):
                key = entry["Key"].removeprefix(self._prefix)
                is_marker = "Size" not in entry
                found.append(OldVersion(key, entry["VersionId"], entry.get("Size", 0), is_marker))
        return found

    def folders(self) -> list[str]:
        return [
            entry["Prefix"].split("/")[-2]
            for page in self._pages(Prefix=self._prefix, Delimiter="/")
            for entry in page.get("CommonPrefixes", ())
        ]

    def read(self, version: OldVersion) -> bytes:
        def receive() -> bytes:
            answer = self._call("get_object", Key=self._prefix + version.key, VersionId=version.id)
            return bytes(answer["Body"].read())

        return self._backend.request("get", version.key, receive)

    def delete(self, versions: Sequence[OldVersion]) -> None:
        self._delete([{"Key": self._prefix + each.key, "VersionId": each.id} for each in versions])

    def try_delete(self, key: str) -> str | None:
        head = partial(self._call, "head_object", Key=self._prefix + key)
        version_id = self._backend.request("head", key, head).get("VersionId")
        self._backend.delete([key])
        self.may_exist = version_id is not None
        if version_id in (None, "null"):
            return None
        try:
            if left := [each for each in self.listing(dirname(key)) if each.key == key]:
                self.delete(left)
        except RejectedError as error:
            return (
                f"it has versioning, and refuses to list or delete old versions ({error.reason}); "
                "that takes s3:ListBucketVersions and s3:DeleteObjectVersion"
            )
        return None

    def _pages(self, **arguments: str) -> Iterator[dict[str, Any]]:
        while True:
            ask = partial(self._call, "list_object_versions", **arguments)
            page = self._backend.request("list", "", ask)
            yield page
            # A store that knows no versions may answer with an ordinary listing.
            if not (page.get("IsTruncated") and page.get("NextKeyMarker")):
                return
            arguments["KeyMarker"] = page["NextKeyMarker"]
            arguments.pop("VersionIdMarker", None)
            if page.get("NextVersionIdMarker"):
                arguments["VersionIdMarker"] = page["NextVersionIdMarker"]
