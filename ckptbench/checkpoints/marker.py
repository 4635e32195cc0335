"""The marker that makes a folder one of our runs, and tells whether that run is still alive."""

import os
import socket
import time
from collections.abc import Iterable
from contextlib import suppress

import msgspec
import psutil
from msgspec import Struct, structs

from ckptbench import host
from ckptbench.backends.versions import OldVersion
from ckptbench.errors import RejectedError
from ckptbench.transfer.store import OpenStore
from ckptbench.units import MIB

MARKER = ".ckptbench-run.json"
RUN_PREFIX = "ckptbench-"
REFRESH_S = 60
# Generous, because the writer's clock is another host's.
_STALE_S = 15 * REFRESH_S
_MOST_READ = 20  # Run ids sort by their start.


class Marker(Struct, kw_only=True):
    format_version: int = 1
    run_id: str
    host: str
    pid: int
    pid_space: str
    """Equal for two processes only if they mean the same process by a pid."""
    pid_started: int
    refreshed_at: float
    keep: bool
    ended: bool = False
    staging_dirs: list[str] = []
    """Where its hosts may hold a folder of staged files, which has a marker of its own."""

    @classmethod
    def ours(cls, run_id: str, *, keep: bool) -> "Marker":
        return cls(
            run_id=run_id,
            host=socket.gethostname(),
            pid=os.getpid(),
            pid_space=host.pid_space(),
            pid_started=host.start_ticks(os.getpid()) or 0,
            refreshed_at=time.time(),
            keep=keep,
        )

    @property
    def live(self) -> bool:
        if self.ended:
            return False
        if self.pid_space == host.pid_space():
            started = host.start_ticks(self.pid)
            if started is not None or not (self.pid < 2**31 and psutil.pid_exists(self.pid)):
                return started == self.pid_started
        return time.time() - self.refreshed_at < _STALE_S


def live_neighbours(store: OpenStore, own_folder: str) -> list[str]:
    """List the other runs that are going on in this target."""
    folders = [name for name in store.backend.folders("") if name.startswith(RUN_PREFIX)]
    markers = (read_marker(store, name) for name in folders[-_MOST_READ:] if name != own_folder)
    return [marker.run_id for marker in markers if marker and marker.live]


def write_marker(store: OpenStore, marker: Marker) -> None:
    marker.refreshed_at = time.time()
    key = f"{RUN_PREFIX}{marker.run_id}/{MARKER}"
    store.backend.publish(key, memoryview(msgspec.json.encode(marker)))


def read_marker(store: OpenStore, folder: str) -> Marker | None:
    """Read a folder's marker. `None` if it has none, or one that was copied from another."""
    return _decode(store.read_published(f"{folder}/{MARKER}", MIB), folder)


def read_deleted_marker(store: OpenStore, folder: str, old: Iterable[OldVersion]) -> Marker | None:
    """Read the marker of a run that has ended, and of which a bucket keeps only old versions."""
    versions, key = store.backend.versions, f"{folder}/{MARKER}"
    copies = [each for each in old if each.key == key and 0 < each.size_bytes <= MIB]
    with suppress(RejectedError):
        marker = _decode(map(versions.read, copies), folder) if versions else None
        return marker and structs.replace(marker, ended=True, keep=False)
    return None


def _decode(copies: Iterable[bytes], folder: str) -> Marker | None:
    for data in copies:
        with suppress(ValueError, msgspec.DecodeError, RecursionError):
            marker = msgspec.json.decode(data, type=Marker)
            return marker if folder == RUN_PREFIX + marker.run_id else None
    return None
