"""Write what a trial has shown into its fault: the outcome, its cause, and the fix."""

from collections.abc import Sequence

from ckptbench.analysis.schema import Fault, RunDifference
from ckptbench.commands.drill.job.causes import Scene, cause_of, incomplete_pick
from ckptbench.commands.drill.job.history import History
from ckptbench.commands.drill.job.sameness.comparison import Comparison
from ckptbench.commands.drill.job.verdict import is_a_loss
from ckptbench.jobs.advice import fix_sentence, observed_setup
from ckptbench.probe.stacks import STACKS, TORCH, Stack
from ckptbench.probe.stacks.advice import Problem
from ckptbench.specs.drill import POWER_CUT, USUALLY_ALLOWED


class Judge:
    def __init__(
        self, histories: Sequence[History], allowed: Sequence[str] | None, *, in_bucket: bool
    ) -> None:
        """`allowed` has the kinds of difference that the user accepts, if they have chosen."""
        self._histories, self._allowed, self._in_bucket = histories, allowed, in_bucket
        self._usual_kinds: set[str] = set()
        """What differs even when the job resumes from a whole checkpoint."""

    @property
    def stack(self) -> Stack:
        seen = {name for history in self._histories for name in history.stacks}
        return next((stack for name, stack in STACKS.items() if name in seen), TORCH)

    def enter(self, fault: Fault, scene: Scene) -> None:
        before, restart, verdict = scene.before, scene.restart, scene.verdict
        fault.outcome, fault.error = verdict.outcome, restart.error or ""
        fault.step = fault.step or before.steps
        fault.completed_step = scene.owed[-1].step if scene.owed else None
        fault.is_loss = is_a_loss(verdict, before, scene.owed)
        fault.is_state_compared = verdict.is_compared
        if verdict.outcome in ("resumed", "started-over"):
            fault.resumed_from_step = verdict.step
            fault.steps_lost = max(fault.step - (verdict.step or 0), 0)
        if verdict.outcome == "wrong-state":
            step = (verdict.step or fault.completed_step or 0) + 1
            what = f"Before step {step:,}, {verdict.flaw}."
            fault.differences = [
                RunDifference(kind="weights", step=step, rank=verdict.rank, what=what)
            ]
        if scene.comparison:
            self._enter_comparison(fault, scene, scene.comparison)
        if fault.is_loss:
            fault.why, problem = cause_of(scene)
            fault.cure = self.fix(problem) if problem else ""
        elif fault.kind == POWER_CUT and not (fault.crash_point or fault.has_failed) and scene.owed:
            syncs = scene.owed[-1].has_synced or self.stack.syncs_unseen
            fault.was_lucky = bool(scene.owed[-1].writes) and not syncs
            fault.cure = self.fix(Problem.UNSYNCED) if fault.was_lucky else None

    def fix(self, problem: Problem) -> str:
        newest = self._histories[-1]
        setup = observed_setup(
            self.stack.name,
            (trait for history in self._histories for trait in history.traits),
            newest.identity.versions if newest.identity else {},
            in_bucket=self._in_bucket,
            in_background=any(each.in_background for each in newest.saves),
            writers=len({write.rank for each in newest.saves for write in each.writes}),
        )
        return fix_sentence(problem, setup)

    def _enter_comparison(self, fault: Fault, scene: Scene, comparison: Comparison) -> None:
        """A difference that only an incomplete checkpoint causes is never accepted by default."""
        incomplete = incomplete_pick(scene)
        for rank, (kind, step, what, problem) in comparison.found:
            is_usual = kind in USUALLY_ALLOWED and problem is not Problem.SHARES_RANDOM_STATE
            if not incomplete:
                self._usual_kinds.add(kind)
            elif kind not in self._usual_kinds:
                what, is_usual = f"It resumes from {incomplete}. {what}", False
                problem = Problem.UNSYNCED if scene.cut else Problem.PICKS_TORN
            is_allowed = kind in self._allowed if self._allowed else is_usual
            fix = self.fix(problem) if problem else ""
            fault.differences.append(
                RunDifference(
                    kind=kind, step=step, rank=rank, what=what, is_allowed=is_allowed, fix=fix
                )
            )
        fault.resized_to = comparison.ranks
        fault.unchecked, fault.compared = comparison.unchecked, comparison.steps
        fault.matched_steps, fault.weights_within = comparison.closeness
        if failing := [each for each in fault.differences if not each.is_allowed]:
            fault.outcome, fault.why = "diverged", " ".join(each.what for each in failing)
            fault.cure = ". Also ".join(dict.fromkeys(each.fix for each in failing if each.fix))
