"""Tell a checkpoint that is still being written from one whose writer has died."""

import time
from contextlib import suppress
from itertools import pairwise

from ckptbench import host
from ckptbench.analysis.schema import CheckedCheckpoint
from ckptbench.commands.verify.place import Place
from ckptbench.errors import MissingError, Notice, RejectedError
from ckptbench.transfer.tree import root_of
from ckptbench.units import format_duration
from ckptbench.workloads import filenames
from ckptbench.workloads.inventory import Candidate

RECENT_S = 900.0
"""A save that began longer ago, and has shown no sign of life since, is taken for dead."""
_LEAST_QUIET_S, _MOST_QUIET_S, _LOOKS = 2.0, 120.0, 4
_LASTING = ("checksum", "nan", "unreadable")
"""No later write would mend these."""


class Writers:
    def __init__(self, place: Place, notice: Notice) -> None:
        self._place, self._notice = place, notice

    def has_one(self, candidate: Candidate, row: CheckedCheckpoint) -> bool:
        """Tell whether a process of this host, or a multipart upload, is writing its files."""
        is_damaged = row.state == "damaged"
        if not is_damaged and time.time() - candidate.last_change_s > RECENT_S:
            return False
        own = [str(entry.path) for entry in candidate.entries]
        paths = host.files_open_for_writing(own) if self._place.store.file_system else []
        if is_damaged and not self._place.store.file_system:
            paths = [
                path for path in self._uploading() if path.startswith(tuple(f"{o}/" for o in own))
            ]
        is_data = (filenames.is_tensor_file(path) for path in paths)
        is_no_log = (not filenames.is_a_log(path) for path in paths)
        return any(is_no_log if is_damaged else is_data)

    def after_a_pause(
        self, candidate: Candidate, row: CheckedCheckpoint, whole: Candidate | None
    ) -> Candidate | None:
        """Look at a damaged checkpoint again, until it changes or a writer would have gone on.

        Gives what is there then. `whole` is another of its job's, and shows a save's pauses.
        """
        may_be_growing = all(flaw.kind not in _LASTING for flaw in row.flaws)
        quiet_s = _longest_pause_s(whole) if may_be_growing else 0
        left_s = min(candidate.last_change_s + quiet_s - time.time(), quiet_s)
        if left_s > _LEAST_QUIET_S:
            span = format_duration(left_s)
            self._notice(f"{row.name} is incomplete and new; waiting {span} to see if it grows")
        now = self._as_it_is(candidate)
        for _ in range(_LOOKS if left_s > 0 else 0):
            if not now or now.files != candidate.files:
                break
            time.sleep(left_s / _LOOKS)
            now = self._as_it_is(candidate)
        return now

    def _as_it_is(self, candidate: Candidate) -> Candidate | None:
        found = (each for run in self._place.look() for each in run.checkpoints)
        return next((each for each in found if each.path == candidate.path), None)

    def _uploading(self) -> list[str]:
        with suppress(RejectedError, MissingError):  # That list needs a permission of its own.
            uploads = self._place.store.backend.open_uploads("")
            recent = (key for key, began_s in uploads.items() if time.time() - began_s < RECENT_S)
            return [str(root_of(self._place.store) / key) for key in recent]
        return []


def _longest_pause_s(whole: Candidate | None) -> float:
    times = sorted(file.modified_s or 0 for file in whole.files.values()) if whole else []
    pause_s = max((later - earlier for earlier, later in pairwise(times)), default=0)
    return min(max(2 * pause_s, _LEAST_QUIET_S), _MOST_QUIET_S)
