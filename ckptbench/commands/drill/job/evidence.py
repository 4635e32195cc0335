"""All that one trial has shown. Its verdict follows from this alone, so it can be judged again."""

from msgspec import Struct

from ckptbench.analysis.schema import CheckedCheckpoint
from ckptbench.commands.drill.job.causes import Scene
from ckptbench.commands.drill.job.folder import Listing
from ckptbench.commands.drill.job.history import Entry, History
from ckptbench.commands.drill.job.restart import restart_of
from ckptbench.commands.drill.job.sameness.comparison import compare
from ckptbench.commands.drill.job.verdict import judge

EVIDENCE_FILE = ".ckptbench-history.json"
"""It lies in the folder of a trial that is kept."""


class TrialEvidence(Struct, kw_only=True):
    when: str
    folder: str
    before: list[Entry]
    left: Listing
    """The folder after the fault."""
    checked: list[CheckedCheckpoint] = []
    """The checkpoints in it then."""
    cut: list[str]
    """The files that a power cut has shortened."""
    after: list[Entry]
    error: str | None
    """Why the job did not train again."""
    is_reproducible: bool = False
    """An earlier trial's job began with the same batches."""

    def judged(self) -> Scene:
        before, after = History(self.folder, self.before), History(self.folder, self.after)
        restart = restart_of(after, before, self.error)
        verdict, comparison = judge(before, restart), None
        if verdict.outcome == "resumed" and verdict.step:
            comparison = compare(before, after, verdict.step, is_reproducible=self.is_reproducible)
        left, checked, cut = self.left, self.checked, self.cut
        return Scene(self.when, before, left, checked, cut, restart, verdict, comparison)
