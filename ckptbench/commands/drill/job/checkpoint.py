"""One checkpoint of a drilled job: its calls, its files, and how far it has come."""

import os
import re
from dataclasses import dataclass, field

from ckptbench.commands.drill.job.folder import Listing

_LEAST_SHARE_OF_LARGEST = 0.05
_DIGITS = re.compile(r"\d+")


@dataclass
class Write:
    rank: int
    place: str
    size_bytes: int = 0
    has_ended: bool = False


@dataclass(eq=False)
class Checkpoint:
    step: int
    writes: list[Write] = field(default_factory=list)
    """In the order in which they began. A save by a route that the probe does not know has none."""
    open_calls: int = 0
    pending: int = 0
    """The ranks whose background work has not ended."""
    in_background: bool = False
    needs_trainer: bool = False
    """Its background work ends only when the training loop asks for it, as in Megatron."""
    has_failed: bool = False
    has_synced: bool = False
    left_by: set[int] = field(default_factory=set)
    """The ranks that have gone on training."""
    is_complete: bool = False
    ended_s: float = 0.0
    files: Listing = field(default_factory=dict)
    """All that changed in the folder while it was saved."""

    @property
    def is_in_flight(self) -> bool:
        return bool(self.open_calls or self.pending)

    @property
    def size_bytes(self) -> int:
        return sum(file.size_bytes for file in self.files.values())

    @property
    def ended_writes(self) -> int:
        return sum(write.has_ended for write in self.writes)

    def writes_of(self, rank: int) -> list[Write]:
        return [write for write in self.writes if write.rank == rank]

    def has_written_like(self, rank: int, place: str) -> bool:
        return any(pattern_of(each.place) == pattern_of(place) for each in self.writes_of(rank))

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
        least = _LEAST_SHARE_OF_LARGEST * largest
        return {name: file for name, file in self.files.items() if file.size_bytes >= least}


def pattern_of(name: str) -> str:
    return _DIGITS.sub("", name)
