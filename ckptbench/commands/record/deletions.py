"""Find the checkpoints that were deleted or overwritten while no newer one was durable."""

import math
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import NamedTuple

from ckptbench.jobs.attempts import Act, Attempt
from ckptbench.jobs.written import LEAST_SHARE, Written
from ckptbench.probe.places import is_url
from ckptbench.probe.stacks import STACKS

_MOST_SAVES_BACK = 64
"""A folder's rename is followed only for so many of the newest checkpoints."""


class Removal(NamedTuple):
    at: float
    act: Act
    path: str
    is_overwrite: bool


class EarlyRemoval(NamedTuple):
    older: Written
    newer: Written
    removal: Removal


def early_removals(
    attempt: Attempt, checkpoints: Sequence[Written], doubt_s: float
) -> Iterator[EarlyRemoval]:
    """`doubt_s` is how far two hosts' times may be off."""
    removals = _Files(attempt, checkpoints).removals
    starts = [each.calls.start for each in checkpoints]
    for index, older in enumerate(checkpoints[:-1]):
        if not (removal := _end_of(older, removals)):
            continue
        clock = removal.act.rank.description.clock
        newer = range(index + 1, max(bisect_right(starts, removal.at), index + 2))
        if all(checkpoints[n].is_unsafe_at(removal.at, clock, doubt_s) for n in newer):
            yield EarlyRemoval(older, checkpoints[newer[-1]], removal)


def _end_of(written: Written, removals: dict[Act, Removal]) -> Removal | None:
    """Find the removal after which some part of a checkpoint had no copy left."""
    ends = [
        max((removals[act] for act in copies), key=lambda removal: removal.at)
        for copies in written.copies
        if all(act in removals for act in copies)
    ]
    return min(ends, key=lambda removal: removal.at, default=None)


class _Files:
    """Plays the job's writes, renames and deletions back."""

    def __init__(self, attempt: Attempt, checkpoints: Sequence[Written]) -> None:
        self.removals: dict[Act, Removal] = {}
        """For each call that wrote, the first loss of one of its large files."""
        self._writers: dict[str, Act] = {}
        self._checkpoint_of = {act: each for each in checkpoints for act in each.calls.acts}
        self._most_files = _MOST_SAVES_BACK * max((len(c.files) for c in checkpoints), default=0)
        for act in attempt.acts:
            self._write(act)
            for at, path, new_path in act.call.changes:
                if new_path is None:
                    self._lose(path, Removal(at + act.shift_s, act, path, is_overwrite=False))
                else:
                    self._rename(path, new_path, at + act.shift_s, act)

    def _write(self, act: Act) -> None:
        if not (written := self._checkpoint_of.get(act)):
            return
        least_bytes = LEAST_SHARE * written.stored_bytes / math.sqrt(len(written.files) or 1)
        renamed_at = {new_path: at for at, _, new_path in act.call.changes}
        renames = any(STACKS[name].renames_unseen for name in act.call.stacks)
        own_at = act.call.end if renames else act.call.start
        for path, size_bytes in act.call.files.items():
            if size_bytes >= least_bytes and not is_url(path):  # An object is replaced whole.
                at = renamed_at.get(path, own_at) + act.shift_s
                self._lose(path, Removal(at, act, path, is_overwrite=True))
                self._writers[path] = act

    def _rename(self, old: str, new: str, at: float, act: Act) -> None:
        self._lose(new, Removal(at, act, new, is_overwrite=True))
        recent = (
            [old] if old in self._writers else islice(reversed(self._writers), self._most_files)
        )
        for path in [p for p in recent if p == old or p.startswith(f"{old}/")]:
            self._writers[new + path.removeprefix(old)] = self._writers.pop(path)

    def _lose(self, path: str, removal: Removal) -> None:
        writer = self._writers.get(path)
        if writer and self._checkpoint_of[writer] is not self._checkpoint_of.get(removal.act):
            self.removals.setdefault(writer, removal)
            del self._writers[path]
        elif writer and not removal.is_overwrite:  # Its own save has sent it on.
            del self._writers[path]
