"""What one save wrote: its files, what it wrote twice, and when that was durable."""

import os
from collections import Counter
from functools import cached_property
from typing import NamedTuple

from ckptbench.jobs.attempts import Act
from ckptbench.jobs.events import Look
from ckptbench.jobs.saves import SaveCalls
from ckptbench.probe.files import negligible_bytes
from ckptbench.probe.pagecache import Mount
from ckptbench.probe.places import is_url
from ckptbench.probe.stacks import STACKS

LEAST_SHARE = 0.01
"""A smaller part of a checkpoint is a note beside its data."""
MOST_UNSEEN_SHARE = 0.1
"""With more of a checkpoint from unknown calls, nothing is said of who writes it."""


class File(NamedTuple):
    path: str
    size_bytes: int
    act: Act

    @property
    def identity(self) -> tuple[str, str]:
        """Two hosts' own disks hold two files of one name."""
        return disk_of(self.act), self.path


def mount_of(act: Act) -> Mount | None:
    return Mount(*act.looks[0].mount) if act.looks else None


def disk_of(act: Act) -> str:
    mount = mount_of(act)
    return act.rank.description.host if mount and mount.is_of_one_host else ""


class Written:
    def __init__(self, calls: SaveCalls) -> None:
        self.calls = calls
        writers = [act for act in calls.acts if act.call.files]
        staged = [act for act in writers if _was_sent_on(act, calls.acts)]
        self.writers = [act for act in writers if act not in staged] or staged
        self.went_elsewhere = self.writers == staged
        """Its own save deleted its files, after some call that is not wrapped had sent them on."""

    @property
    def places(self) -> list[str]:
        """Where its first rank's saves went, under the names that they had in the end."""
        acts = [act for act in self.writers if act.call.place] or self.calls.saves
        places = [act.call.place for act in acts if act.call.place and act.rank is acts[0].rank]
        return list(map(self.calls.final_path, places))

    @cached_property
    def files(self) -> list[File]:
        """Each rank's files. One that two ranks wrote stands here twice."""
        return [*self._seen_files, *self._found_files]

    @cached_property
    def files_of_known_writers(self) -> list[File]:
        """Small files that were found beside the others count for the rank that found them.

        Large ones may be any rank's, which wrote them by a route that the probe does not know.
        """
        found_bytes = _bytes_of(self._found_files)
        is_small = found_bytes <= MOST_UNSEEN_SHARE * _bytes_of(self.distinct_files)
        is_alone = self.calls.attempt.world_size == 1
        return self.files if is_small or is_alone else self._seen_files

    @cached_property
    def _seen_files(self) -> list[File]:
        own: dict[tuple[int, str], File] = {}
        for act in self.writers:
            for path, size_bytes in act.call.files.items():
                own.setdefault((act.rank.number, path), File(path, size_bytes, act))
        return list(own.values())

    @cached_property
    def _found_files(self) -> list[File]:
        files = []
        known = {file.path for file in self._seen_files}
        for act in self.writers:
            for look in act.looks:
                files += [File(p, size, act) for p, size in look.found.items() if p not in known]
                known |= look.found.keys()
        return files

    @cached_property
    def distinct_files(self) -> list[File]:
        return list({file.identity: file for file in self.files}.values())

    @cached_property
    def bytes_by_rank(self) -> Counter[int]:
        sizes: Counter[int] = Counter()
        for file in self.files_of_known_writers:
            sizes[file.act.rank.number] += file.size_bytes
        for rank, write in self.calls.slow_writes:
            sizes[rank.number] += write.size_bytes
        return sizes

    @cached_property
    def stored_bytes(self) -> int:
        if self.calls.is_inferred:
            return self.bytes_by_rank.total()
        return _bytes_of(self.distinct_files)

    @property
    def rewritten_bytes(self) -> int:
        """What several ranks wrote to the same file."""
        return _bytes_of(self.files) - _bytes_of(self.distinct_files)

    @cached_property
    def copies(self) -> list[list[Act]]:
        """Group the calls that wrote the very same tensors."""
        openers = {
            (act.rank, act.call.place): act.call.signature
            for act in self.calls.foreground
            if act.call.is_pending
        }
        groups: dict[object, list[Act]] = {}
        group_of_file: dict[str | None, list[Act]] = {}
        for act in self.writers:
            signature = openers.get((act.rank, act.call.place), act.call.signature)
            group = group_of_file.get(act.call.copy_of)
            if group is None:
                group = groups.setdefault((act.rank, signature) if signature else act, [])
            group.append(act)
            group_of_file |= dict.fromkeys(act.call.files, group)
        return list(groups.values())

    @cached_property
    def copied_bytes(self) -> int:
        """What is stored a second time, under another name."""
        total = sum(act.call.duplicate_bytes or _weights_twice(act) for act in self.writers)
        for copies in self.copies:
            sizes = {act.call.place: sum(act.call.files.values()) for act in copies}
            total += sum(sizes.values()) - max(sizes.values())
        return total

    @property
    def durable_at(self) -> float | None:
        negligible = negligible_bytes(self.stored_bytes)
        large = [act for act in self.writers if sum(act.call.files.values()) > negligible]
        moments = [self._durable_at(act) for act in large]
        is_unseen = self.calls.awaited or self.is_only_flushed or self.went_elsewhere
        if not moments or None in moments or is_unseen:
            return None
        return max(moment or 0.0 for moment in moments)

    @cached_property
    def is_only_flushed(self) -> bool:
        """Whether its pages may be clean only because a file was replaced, and nothing was synced.

        ext4 and XFS then start writing at once. But until their journal's next commit, a crash
        can still leave the file empty.
        """
        calls = [act.call for act in self.calls.acts]
        is_synced = sum(call.synced_bytes for call in calls) >= LEAST_SHARE * self.stored_bytes
        if (
            is_synced
            or self.went_elsewhere
            or any(STACKS[name].syncs_unseen for call in calls for name in call.stacks)
        ):
            return False
        mounts = filter(None, map(mount_of, self.writers))
        is_on_disk = any(mount.is_of_one_host and not mount.is_memory for mount in mounts)
        renames = any(new_path for call in calls for _, _, new_path in call.changes)
        return is_on_disk and (renames or any(call.overwrites for call in calls))

    def _durable_at(self, act: Act) -> float | None:
        if _is_remote(act):
            return self._written_end
        look = next((look for look in act.looks if look.is_durable), None)
        if not look:
            return None
        if look.dirty_at is None or look.dirty_at + act.shift_s < self._written_end:
            return self._written_end
        return (look.dirty_at + look.at) / 2 + act.shift_s

    @cached_property
    def _written_end(self) -> float:
        return self.calls.written_end

    @property
    def unsynced_bytes(self) -> int | None:
        """What was only in memory when the last call of the save had ended."""
        local = [act for act in self.writers if not _is_remote(act)]
        looks = [self._look_at_the_end(act) for act in local]
        if not self.writers or None in looks or self.went_elsewhere:
            return None
        return min(sum(look.unsynced_bytes or 0 for look in looks if look), self.stored_bytes)

    @property
    def unsynced_files(self) -> list[str]:
        looks = [look for act in self.writers if (look := self._look_at_the_end(act))]
        looks.sort(key=lambda look: look.unsynced_bytes or 0, reverse=True)
        paths = (path for look in looks for path in look.unsynced_files)
        return list(dict.fromkeys(map(os.path.basename, paths)))

    def _look_at_the_end(self, act: Act) -> Look | None:
        known = [look for look in act.looks if look.unsynced_bytes is not None]
        if not known or self._durable_at(act) == self._written_end:
            return known[-1] if known else None
        dirty = [look for look in known if not look.is_durable]
        later = (look for look in dirty if look.at + act.shift_s >= self._written_end)
        return next(later, dirty[-1])

    def is_unsafe_at(self, moment: float, clock: str, doubt_s: float) -> bool:
        """Tell whether it is known that a crash at this moment would have lost it.

        The moment was taken on `clock`. A time on another clock is `doubt_s` less sure.
        """
        if self.is_only_flushed and moment <= max(act.end for act in self.calls.acts):
            return True
        least_bytes = LEAST_SHARE * self.stored_bytes
        second_copies = {act for copies in self.copies for act in copies[1:]}
        for act in self.calls.acts:
            size_bytes = max(sum(act.call.files.values()), act.call.synced_bytes)
            if act in second_copies or size_bytes < least_bytes:
                continue
            times = [act.call.data_end, *(look.dirty_at for look in act.looks)]
            margin_s = 0.0 if act.rank.description.clock == clock else doubt_s
            if any(time and time + act.shift_s > moment + margin_s for time in times):
                return True
        return False


def _bytes_of(files: list[File]) -> int:
    return sum(file.size_bytes for file in files)


def _was_sent_on(writer: Act, acts: list[Act]) -> bool:
    """Tell whether a call's files only served an upload, or were deleted by their own save."""
    later = [act.call for act in acts if act.rank is writer.rank and act.start > writer.start]
    gone = {path for call in later for _, path, new_path in call.changes if new_path is None}
    gone |= {call.copy_of for call in later if call.copy_of and is_url(call.place or "")}
    gone |= {path for act in acts if act is not writer for path in act.call.sent}
    return gone >= writer.call.files.keys()


def _weights_twice(act: Act) -> int:
    """A stack may save the weights, and then call another one that saves them too."""
    endings = [ending for name in act.call.stacks if (ending := STACKS[name].weights_ending)]
    if len(endings) < 2:
        return 0
    files = act.call.files.items()
    return min(sum(size for path, size in files if path.endswith(each)) for each in endings)


def _is_remote(act: Act) -> bool:
    return all(map(is_url, act.call.files))
