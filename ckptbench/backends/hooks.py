"""What only some stores need to do. Each default suits an object store, and does nothing."""

from collections.abc import Sequence


class Hooks:
    def make_folder(self, folder: str) -> None:
        """Make a folder and those above it, up to the target. `""` makes the target itself."""
        return

    def seal(self, keys: Sequence[str]) -> None:
        """Make the names of newly written files durable."""
        return

    def rename_folder(self, folder: str, name: str) -> bool:
        """Rename a folder. Returns false where that cannot be done."""
        return False

    def prune(self, folder: str) -> None:
        """Remove a folder and those below it, as far as they are empty."""
        return

    def evict(self, key: str) -> int:
        """Drop a file from the client's cache. Returns the bytes that stayed there."""
        return 0

    def open_uploads(self, folder: str) -> dict[str, float]:
        """List the unfinished multipart uploads below a folder, each with its start since 1970."""
        return {}

    def abort_uploads(self, folder: str) -> int:
        """Abort the unfinished uploads below a folder, which no listing shows. Counts them."""
        return 0

    def check_endpoints(self, key: str) -> None:
        """Raise unless each of the store's endpoints shows this file."""
        return

    def drop_closed_connections(self) -> int:
        """Count the idle connections that the store has closed. `connect` then opens one each."""
        return 0

    def share_access(self) -> None:
        """Set this process up, so that other libraries reach the target as this client does."""
        return
