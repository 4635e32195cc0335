"""A user's folder or bucket as a tree of entries, to find checkpoints in."""

from pathlib import Path

from ckptbench.transfer.store import OpenStore
from ckptbench.units import MIB
from ckptbench.workloads.listing import BucketEntry, Entry

_MOST_TEXT_BYTES = 16 * MIB


def root_of(store: OpenStore) -> Path:
    """Give the path that entries have for the store's own folder."""
    place = store.backend.target.place
    return Path(place) if store.file_system else Path("/", place.rpartition("/")[2] or "root")


def tree_of(store: OpenStore, folder: str = "") -> Entry | None:
    """List a folder afresh. Gives `None` if it is no folder, or an empty prefix."""
    root = root_of(store)
    if store.file_system:
        entry = Entry(root / folder)
        return entry if entry.is_folder else None
    if not (listing := store.backend.dated_listing(folder)):
        return None

    def read(path: Path) -> bytes:
        key = str(path.relative_to(root))
        return store.read_bytes(key, min(listing[key].size_bytes, _MOST_TEXT_BYTES))

    below = {key.removeprefix(folder and f"{folder}/"): file for key, file in listing.items()}
    return BucketEntry(root / folder, {key: file for key, file in below.items() if key}, read)
