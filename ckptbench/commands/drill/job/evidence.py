"""All that one trial has shown. Its verdict follows from this alone, so it can be judged again."""

from msgspec import Struct

from ckptbench.analysis.schema import CheckedCheckpoint
from ckptbench.commands.drill.job.causes import Scene
from ckptbench.commands.drill.job.folder import Listing
from ckptbench.commands.drill.job.history import Entry, History
from ckptbench.commands.drill.job.restart import restart_of
from ckptbench.commands.drill.job.sameness.comparison import compare, compare_across_sizes
from ckptbench.commands.drill.job.verdict import judge, judge_whole_tensors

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
    cut: list[str] = []
    """The files that a power cut has shortened."""
    forgotten: list[str] = []
    """The names that it has lost."""
    crashed_at: int | None = None
    """If the job ran on, the folder was put back to what it was after so many entries."""
    lacking: list[str] = []
    """What the save then had yet to write."""
    after: list[Entry] = []
    error: str | None = None
    """Why the job did not train again."""
    is_reproducible: bool = False
    """An earlier trial's job began with the same batches."""
    has_another_command: bool = False

    def judged(self) -> Scene:
        whole, after = History(self.folder, self.before), History(self.folder, self.after)
        before = (
            whole
            if self.crashed_at is None
            else History(self.folder, self.before[: self.crashed_at])
        )
        restart = restart_of(after, whole, self.error)
        verdict, comparison = judge(whole, restart), None
        is_resized = whole.pids.keys() != after.pids.keys() and not self.error
        if self.has_another_command and (is_resized or verdict.outcome == "wrong-state"):
            joined = judge_whole_tensors(whole, restart)
            is_resized |= joined.is_compared and joined.outcome == "resumed"
            verdict = joined if is_resized else verdict
        else:
            is_resized = False
        if verdict.outcome == "resumed" and verdict.step and is_resized:
            comparison = compare_across_sizes(whole, after, verdict.step)
        elif verdict.outcome == "resumed" and verdict.step:
            comparison = compare(whole, after, verdict.step, is_reproducible=self.is_reproducible)
        left = self.left, self.checked, self.cut, self.forgotten, self.lacking
        return Scene(self.when, before, *left, restart, verdict, comparison)
