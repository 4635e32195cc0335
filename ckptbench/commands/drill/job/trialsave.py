"""One save of a drilled job, with what only a drill sees: each write, and the folder's files."""

import os
import re
from dataclasses import dataclass, field

from ckptbench.commands.drill.job.folder import Listing
from ckptbench.integrity.siblings import Sibling
from ckptbench.jobs.saves import SaveCalls
from ckptbench.probe.call import SYNCING

_LEAST_SHARE_OF_A_PART = 0.05
_DIGITS = re.compile(r"\d+")


@dataclass
class Write:
    rank: int
    place: str
    size_bytes: int = 0
    has_ended: bool = False


@dataclass(eq=False)
class TrialSave:
    calls: SaveCalls
    writes: list[Write] = field(default_factory=list)
    """In the order in which they began. A save by a route that the probe does not know has none."""
    open_waits: int = 0
    """The calls in which training waits for it, or commits it."""
    is_written_beside_steps: bool = False
    left_by: set[int] = field(default_factory=set)
    """The ranks that have gone on training."""
    is_complete: bool = False
    ended_s: float = 0.0
    files: Listing = field(default_factory=dict)
    """All that changed in the folder while it was saved."""

    @property
    def step(self) -> int:
        return self.calls.step

    @property
    def in_background(self) -> bool:
        return self.calls.is_in_background or self.is_written_beside_steps

    @property
    def needs_training_loop(self) -> bool:
        return self.calls.needs_training_loop

    @property
    def is_in_flight(self) -> bool:
        is_open = any(act.call.is_open for act in self.calls.acts)
        return is_open or bool(self.open_waits or self.calls.awaited)

    @property
    def is_under_way(self) -> bool:
        return bool(self.writes or self.files) or any(not a.call.is_open for a in self.calls.saves)

    @property
    def has_failed(self) -> bool:
        return any(act.call.has_failed for act in self.calls.saves)

    @property
    def has_synced(self) -> bool:
        return any(SYNCING in act.call.phases for act in self.calls.acts)

    @property
    def size_bytes(self) -> int:
        return sum(file.size_bytes for file in self.files.values())

    @property
    def ended_writes(self) -> int:
        return sum(write.has_ended for write in self.writes)

    def writes_of(self, rank: int) -> list[Write]:
        return [write for write in self.writes if write.rank == rank]

    @property
    def own_folder(self) -> str:
        """The folder that holds its large files, or `""` if they lie among others."""
        folders = [os.path.dirname(name) for name in self._large_files]
        shared = os.path.commonpath(folders) if folders else ""
        return shared if len(self._large_files) > 1 or _DIGITS.search(shared) else ""

    @property
    def parts(self) -> Listing:
        """Its files, without the logs and pointers beside them."""
        if folder := self.own_folder:
            return {name: f for name, f in self.files.items() if name.startswith(f"{folder}/")}
        return self._large_files

    @property
    def name(self) -> str:
        return self.own_folder or " and ".join(sorted(self._large_files)[:2])

    @property
    def as_sibling(self) -> Sibling:
        """A copy beside a numbered file, such as `last.ckpt`, is a checkpoint of its own."""
        sizes = {
            name.removeprefix(f"{self.own_folder}/"): f.size_bytes for name, f in self.parts.items()
        }
        numbered = {name: size for name, size in sizes.items() if _DIGITS.search(name)}
        if self.own_folder or not numbered:
            return Sibling(self.name, sizes)
        return Sibling(min(numbered), numbered)

    def is_whole_in(self, listing: Listing) -> bool:
        return set(self.parts.values()) <= set(listing.values())

    def has_lost_a_file_in(self, listing: Listing) -> bool:
        present = set(listing.values())
        return any(name not in listing and f not in present for name, f in self.parts.items())

    def follow_renames(self, listing: Listing) -> None:
        names = {file: name for name, file in listing.items()}
        self.files = {
            (name if listing.get(name) == file else names.get(file, name)): file
            for name, file in self.files.items()
        }

    @property
    def _large_files(self) -> Listing:
        largest = max((file.size_bytes for file in self.files.values()), default=0)
        least = _LEAST_SHARE_OF_A_PART * largest
        return {name: file for name, file in self.files.items() if file.size_bytes >= least}
