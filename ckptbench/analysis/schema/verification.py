"""What `verify` adds to its case."""

from typing import Literal

from msgspec import Struct

from ckptbench.analysis.schema.bounds import Count, Moment, Seconds

FlawKind = Literal[
    "missing",
    "empty",
    "cut-off",
    "structure",
    "checksum",
    "unwritten",
    "nan",
    "unreadable",
    "pointer",
]
CheckpointState = Literal["whole", "damaged", "in-progress", "unfinished", "not-checked"]
Depth = Literal["checksums", "values", "structure", "names"]


class Flaw(Struct, kw_only=True):
    file: str
    kind: FlawKind
    what: str
    """It goes on from the file's name, as in "is missing"."""


class CheckedCheckpoint(Struct, kw_only=True):
    name: str
    place: str
    """The path or URL from which a job resumes."""
    stack: str | None = None
    step: Count | None = None
    size_bytes: Count = 0
    files: Count = 0
    written_at: Moment | None = None
    is_export: bool = False
    """It is a best or final model, or a backup, so it never counts as the newest checkpoint."""
    state: CheckpointState
    """An `unfinished` one has a temporary name, or was never registered, so no job will load it."""
    depth: Depth = "names"
    """`checksums` cover all of its data. `values` means that all was read, but some has none."""
    flaws: list[Flaw] = []
    unprotected_files: list[str] = []
    """Those with no checksum, in which a flipped bit may go unseen."""
    unchecked_files: list[str] = []
    """Those in a format that is not known."""
    may_lack_files: bool = False
    """It has no list of its files and no like neighbour, so a missing file may go unseen."""


class Verification(Struct, kw_only=True):
    checked_at: Moment
    is_quick: bool = False
    checkpoints: list[CheckedCheckpoint] = []
    """Oldest first, within each run."""
    pointer_flaws: list[Flaw] = []
    newest_whole: str | None = None
    """The name of that checkpoint."""
    max_age_s: Seconds | None = None
    read_bytes: Count = 0

    @property
    def newest(self) -> CheckedCheckpoint | None:
        return next((each for each in self.checkpoints if each.name == self.newest_whole), None)

    def age_s(self, checkpoint: CheckedCheckpoint | None) -> float | None:
        if not (checkpoint and checkpoint.written_at):
            return None
        return max((self.checked_at - checkpoint.written_at).total_seconds(), 0)

    def in_state(self, state: CheckpointState) -> list[CheckedCheckpoint]:
        return [each for each in self.checkpoints if each.state == state]
