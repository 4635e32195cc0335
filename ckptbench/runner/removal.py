"""Delete a folder of ours, in an order that a crash cannot turn into a false checkpoint."""

from functools import partial

from ckptbench.backends.base import Backend
from ckptbench.checkpoints.manifest import MANIFEST
from ckptbench.checkpoints.marker import MARKER
from ckptbench.errors import Notice, RejectedError
from ckptbench.transfer.store import OpenStore

# A request of a killed rank can still land after the first listing.
_PASSES = 3


def remove_folder(store: OpenStore, folder: str) -> None:
    """Delete a folder: manifests first, and the marker last so that `clean` can finish."""
    backend, marker = store.backend, f"{folder}/{MARKER}"
    for _ in range(_PASSES):
        listing = backend.listing(folder)
        keys = [key for key in listing if key != marker]
        if not keys:
            break
        manifests = {key for key in keys if key.endswith(f"/{MANIFEST}")}
        store.workers.run(partial(backend.retract, key) for key in manifests)
        store.delete([key for key in keys if key not in manifests])
    store.purge(folder, sparing=marker)
    if marker in listing:
        backend.delete([marker])
    if "/" not in folder:  # Only a run's folder has a marker.
        store.purge(folder)
    backend.prune(folder)


def abort_uploads(backend: Backend, folder: str, notice: Notice) -> int:
    """Abort a folder's open uploads, and count them. A store that refuses gets a notice."""
    try:
        return backend.abort_uploads(folder)
    except RejectedError as error:
        notice(f"unfinished multipart uploads may be left, and billed: {error}")
        return 0
