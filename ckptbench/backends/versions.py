"""What a bucket with versioning still holds, and bills, of the files that were deleted."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import ClassVar, NamedTuple


class OldVersion(NamedTuple):
    """A version that no ordinary listing shows."""

    key: str
    id: str
    size_bytes: int
    is_delete_marker: bool = False


class Versions(ABC):
    """A backend's requests for old versions. Each raises `RejectedError` where it may not."""

    delete_batch: ClassVar[int] = 1
    may_exist = True
    """Turns false once `try_delete` has seen that the bucket has never had versioning."""

    @abstractmethod
    def listing(self, folder: str) -> list[OldVersion]:
        """List those at any depth below a folder."""

    @abstractmethod
    def folders(self) -> list[str]:
        """List the folders right inside the target, also those that hold only old versions."""

    @abstractmethod
    def read(self, version: OldVersion) -> bytes: ...

    @abstractmethod
    def delete(self, versions: Sequence[OldVersion]) -> None:
        """Delete up to `delete_batch` of them for good."""

    @abstractmethod
    def try_delete(self, key: str) -> str | None:
        """Delete a file of ours, and say why its bytes stay if they do."""
