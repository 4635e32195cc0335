"""Follow the files of each save until they have left the page cache. The observer does this."""

from __future__ import annotations

import os
import time
from collections import deque
from contextlib import suppress
from typing import Any, Iterator

from .pagecache import mount_of, unsynced_bytes
from .places import is_url

_MOST_WATCHES, _MOST_RENAMES, _MOST_SYNCED = 64, 256, 4096
_LEAST_PAUSE_S, _MOST_PAUSE_S = 0.01, 1.0
_PAUSE_OVER_AGE, _PAUSE_OVER_COST = 0.05, 50
_CLOCK_TICK_S = 0.02
_MOST_NAMED = 3
_NEVER = float("inf")


def negligible_bytes(size_bytes: int) -> int:
    """A save counts as durable once no more than this of it is left in memory."""
    return min(size_bytes // 100, 2**20)


class Watch:
    """The files of one call, by the names that they had when they were written."""

    def __init__(self, event: dict[str, Any], lists_folder: bool) -> None:
        self.call: int = event["number"]
        self.start: float = event["start"]
        self.end: float = event["end"]
        self.sizes: dict[str, int] = dict(event["files"])
        self.folder: str | None = event.get("completes") or event["place"]
        self.lists_folder = lists_folder
        self.step: int = event["step"]
        self.seen: dict[str, os.stat_result] = {}
        """Each file as it was when it was first seen."""
        self.dirty_at: float | None = None
        self.due = 0.0


class Files:
    def __init__(self) -> None:
        self._renames: deque[tuple[float, str, str]] = deque(maxlen=_MOST_RENAMES)
        self._synced: deque[list[float]] = deque(maxlen=_MOST_SYNCED)
        self._watches: deque[Watch] = deque(maxlen=_MOST_WATCHES)

    def note_changes(self, changes: list[Any], synced: list[list[float]]) -> None:
        """Take in what a call has renamed and synced. `Notes` explains both lists."""
        self._renames.extend((at, old, new) for at, old, new in changes if new)
        self._synced.extend(synced)

    def watch(self, event: dict[str, Any], *, lists_folder: bool) -> None:
        for earlier in list(self._watches):
            if earlier.due == _NEVER and earlier.step != event["step"]:
                self._watches.remove(earlier)
        if event["files"] and not any(map(is_url, event["files"])):
            self._watches.append(Watch(event, lists_folder))

    @property
    def next_due(self) -> float:
        return min((watch.due for watch in self._watches), default=_NEVER)

    def looks(self, *, after_call: bool) -> Iterator[dict[str, Any]]:
        """Look at the files that are due. Only what is news becomes an event."""
        for watch in list(self._watches):
            start = time.monotonic()
            if not after_call and start < watch.due:
                continue
            event = self._look(watch)
            is_dirty = watch.dirty_at == event["at"]
            is_over = False
            if is_dirty and not event["mount"].is_memory:
                pause_s = min(_PAUSE_OVER_AGE * (start - watch.end), _MOST_PAUSE_S)
                cost_s = time.monotonic() - start
                watch.due = start + max(_LEAST_PAUSE_S, pause_s, _PAUSE_OVER_COST * cost_s)
            elif event["unsynced_bytes"] == 0 or is_dirty:
                is_over = True
                self._watches.remove(watch)
            else:
                # Next to nothing is left, the kernel does not tell, or the files are gone. A later
                # sync or rename may tell more.
                watch.due = _NEVER
                is_over = watch.dirty_at is not None
            if after_call or is_over:
                yield event

    def _look(self, watch: Watch) -> dict[str, Any]:
        mount = mount_of(os.path.dirname(next(iter(watch.sizes))))
        found = self._others_in_folder(watch) if watch.lists_folder else {}
        watch.lists_folder = False
        watch.sizes.update(found)
        start = time.monotonic()
        counts = {name: self._unsynced(watch, name) for name in watch.sizes}
        dirty = {name: count for name, count in counts.items() if count}
        negligible = negligible_bytes(sum(watch.sizes.values()))
        unknown_bytes = sum(watch.sizes[name] for name, count in counts.items() if count is None)
        is_dirty = sum(dirty.values()) > negligible
        is_known = is_dirty or unknown_bytes <= negligible
        if is_dirty:
            watch.dirty_at = start
        return {
            "kind": "look",
            "call": watch.call,
            "at": start,
            "dirty_at": watch.dirty_at,
            "unsynced_bytes": sum(dirty.values()) if is_known else None,
            "unsynced_files": sorted(dirty, key=dirty.__getitem__, reverse=True)[:_MOST_NAMED],
            "is_durable": is_known and not is_dirty,
            "found": found,
            "mount": mount,
        }

    def _unsynced(self, watch: Watch, name: str) -> int | None:
        path = self.renamed(name, watch.start)
        try:
            status = os.stat(path)
            is_replaced = watch.seen.setdefault(name, status).st_ino != status.st_ino
            if is_replaced or status.st_size < watch.sizes[name] / 2:
                return None  # A later save has taken its name.
            count = unsynced_bytes(path, status.st_size, mount_of(os.path.dirname(path)))
        except OSError:  # It has lost its name, as when another rank has renamed its folder.
            seen = watch.seen.get(name)
            synced_sizes = self._sizes_at_syncs(seen, watch.start) if seen else []
            return 0 if any(size >= watch.sizes[name] for size in synced_sizes) else None
        if count is None and status.st_size in self._sizes_at_syncs(status, watch.start):
            return 0
        return count

    def _sizes_at_syncs(self, file: os.stat_result, since: float) -> list[float]:
        """List the size that a file had each time that the job synced it."""
        return [
            size
            for at, device, inode, size in self._synced
            if at >= since and (device, inode) == (file.st_dev, file.st_ino)
        ]

    def renamed(self, path: str, since: float) -> str:
        for at, old, new in list(self._renames):
            if at >= since and (path == old or path.startswith(f"{old}/")):
                path = new + path[len(old) :]
        return path

    def _others_in_folder(self, watch: Watch) -> dict[str, int]:
        """Find what was written beside the files that we saw, by the storage's own clock."""
        found = {}
        with suppress(OSError):
            newest = max(os.stat(self.renamed(n, watch.start)).st_mtime for n in watch.sizes)
            earliest = newest - (watch.end - watch.start) - _CLOCK_TICK_S
            known = {self.renamed(name, watch.start) for name in watch.sizes}
            for entry in os.scandir(self.renamed(watch.folder or "", watch.start)):
                if entry.path not in known and entry.is_file(follow_symlinks=False):
                    status = entry.stat()
                    if status.st_mtime >= earliest:
                        found[f"{watch.folder}/{entry.name}"] = status.st_size
        return found
