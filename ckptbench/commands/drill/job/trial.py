"""One trial: start the job, strike it, start it again, and judge."""

import json
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import msgspec

from ckptbench.analysis.schema import Fault, RunDifference
from ckptbench.commands.drill.job import powercut
from ckptbench.commands.drill.job.causes import Scene, cause_of
from ckptbench.commands.drill.job.crash import Crash
from ckptbench.commands.drill.job.evidence import EVIDENCE_FILE, TrialEvidence
from ckptbench.commands.drill.job.faults import PLACEHOLDER, PlannedFault, SkippedError
from ckptbench.commands.drill.job.folder import TrialFolder
from ckptbench.commands.drill.job.history import History
from ckptbench.commands.drill.job.outside import Outside
from ckptbench.commands.drill.job.sameness.turns import begin_alike
from ckptbench.commands.drill.job.start import Start
from ckptbench.commands.drill.job.verdict import checkpoint_of, is_a_loss
from ckptbench.commands.drill.job.watch import HungError, Watch
from ckptbench.jobs.advice import fix_sentence, observed_setup
from ckptbench.jobs.packing import pack_probe
from ckptbench.probe.call import Role
from ckptbench.probe.drill import MOST_WARM_UP_STEPS
from ckptbench.probe.stacks import STACKS, TORCH, Stack
from ckptbench.probe.stacks.advice import Problem
from ckptbench.specs.drill import POWER_CUT, USUALLY_ALLOWED

_STEPS_AGAIN = 3
_NO_STEP = "it ends with no step"


class Trials:
    """Runs them one after another. `scratch` holds the probe, and the job's temporary files."""

    def __init__(
        self, command: Sequence[str], scratch: Path, timeout_s: float, allowed: Sequence[str] | None
    ) -> None:
        """`allowed` has the kinds of difference that the user accepts, if they have chosen."""
        self._allowed = allowed
        self._command, self._scratch, self._timeout_s = command, scratch, timeout_s
        self.histories: list[History] = []
        """That of each first start."""
        self.is_guarded = True
        self._created_outside: set[str] = set()
        probe, temporary = scratch / "probe.zip", scratch / "t"
        pack_probe(probe)
        temporary.mkdir()
        paths = os.pathsep.join(filter(None, (str(probe), os.environ.get("PYTHONPATH"))))
        self._environment = os.environ | {"PYTHONPATH": paths, "TMPDIR": str(temporary)}

    @property
    def stack(self) -> Stack:
        seen = {name for history in self.histories for name in history.stacks}
        return next((stack for name, stack in STACKS.items() if name in seen), TORCH)

    def run(self, plan: PlannedFault, folder: TrialFolder) -> Fault:
        if plan.fault == POWER_CUT:
            powercut.check_knowable(folder)
        with self._started(folder) as watch:
            before, crash = watch.history, Crash(watch, plan)
            self.histories.append(before)
            fault = crash.run()
        powercut.take_away(folder, crash.unwritten)
        left = folder.listing()
        checked = folder.checkpoints([each.as_sibling for each in before.completed[:1]])
        with self._started(folder) as watch:
            error = _watch_restart(watch, before)
        evidence = TrialEvidence(
            when=plan.when,
            folder=folder.place,
            before=before.entries,
            left=left,
            checked=checked,
            cut=list(crash.unwritten),
            after=watch.history.entries,
            error=error,
            is_reproducible=any(begin_alike(each, before) for each in self.histories[:-1][:1]),
        )
        scene = evidence.judged()
        if error == _NO_STEP and scene.restart.has_applied:
            raise SkippedError("the job had no step left to train after it; give it more steps")
        if plan.fault == "preempt":
            crash.judge_the_notice(fault, checkpoint_of(scene.verdict.step, before))
        self._enter(fault, scene, folder, watch.start.began_s)
        if fault.has_failed:
            folder.write(EVIDENCE_FILE, json.dumps(msgspec.to_builtins(evidence)).encode())
        return fault

    def _enter(self, fault: Fault, scene: Scene, folder: TrialFolder, began_s: float) -> None:
        before, restart, verdict = scene.before, scene.restart, scene.verdict
        fault.outcome, fault.error = verdict.outcome, restart.error or ""
        fault.completed_step = before.owed[-1].step if before.owed else None
        fault.is_loss = is_a_loss(verdict, before)
        if verdict.outcome in ("resumed", "started-over"):
            fault.resumed_from_step = verdict.step
            fault.steps_lost = max(fault.step - (verdict.step or 0), 0)
        if restart.first_step_end_s is not None and not restart.error:
            fault.load_s, fault.recovery_s = restart.load_s, restart.first_step_end_s - began_s
            fault.restart_s = max(fault.recovery_s - (restart.load_s or 0), 0)
        self._enter_comparison(fault, scene, folder)
        if fault.is_loss:
            fault.why, problem = cause_of(scene)
            fault.cure = self._fix(problem, before, folder) if problem else ""
        elif fault.kind == POWER_CUT and before.owed and before.owed[-1].writes:
            syncs = before.owed[-1].has_synced or self.stack.syncs_unseen
            fault.was_lucky = not syncs
            if fault.was_lucky:
                fault.cure = self._fix(Problem.UNSYNCED, before, folder)

    def _enter_comparison(self, fault: Fault, scene: Scene, folder: TrialFolder) -> None:
        if scene.verdict.outcome == "wrong-state":
            step = (scene.verdict.step or fault.completed_step or 0) + 1
            what = f"Before step {step:,}, {scene.verdict.flaw}."
            fault.differences = [
                RunDifference(kind="weights", step=step, rank=scene.verdict.rank, what=what)
            ]
        if not (comparison := scene.comparison):
            return
        for rank, (kind, step, what, problem) in comparison.found:
            is_usual = kind in USUALLY_ALLOWED and problem is not Problem.SHARES_RANDOM_STATE
            fault.differences.append(
                RunDifference(
                    kind=kind,
                    step=step,
                    rank=rank,
                    what=what,
                    is_allowed=kind in self._allowed if self._allowed else is_usual,
                    fix=self._fix(problem, scene.before, folder) if problem else "",
                )
            )
        fault.unchecked, fault.compared = comparison.unchecked, comparison.steps
        fault.matched_steps, fault.weights_within = comparison.closeness
        if failing := [each for each in fault.differences if not each.is_allowed]:
            fault.outcome, fault.why = "diverged", " ".join(each.what for each in failing)
            fault.cure = ". Also ".join(dict.fromkeys(each.fix for each in failing if each.fix))

    def _fix(self, problem: Problem, before: History, folder: TrialFolder) -> str:
        setup = observed_setup(
            self.stack.name,
            (trait for history in self.histories for trait in history.traits),
            before.identity.versions if before.identity else {},
            in_bucket=folder.is_bucket,
            in_background=any(each.in_background for each in before.saves),
            writers=len({write.rank for each in before.saves for write in each.writes}),
        )
        return fix_sentence(problem, setup)

    @contextmanager
    def _started(self, folder: TrialFolder) -> Iterator[Watch]:
        command = [word.replace(PLACEHOLDER, folder.place) for word in self._command]
        outside = Outside(folder, str(self._scratch.resolve()), self._created_outside)
        with Start(command, self._environment, self._scratch, outside) as start:
            self.is_guarded = start.guard is not None
            watch = Watch(start, folder, self._timeout_s)
            yield watch
            watch.end()


def _watch_restart(watch: Watch, before: History) -> str | None:
    """Let the job train a few steps, but not save, since its folder may be evidence.

    Until it loads, its steps may be a warm-up. Returns why it did not train.
    """
    steps: dict[int, int] = {}
    unseen_saves = [each.step - 1 for each in before.saves if not each.writes]
    wanted_steps = max(min([MOST_WARM_UP_STEPS, *unseen_saves]), _STEPS_AGAIN)
    try:
        for waiting, _ in filter(None, watch.listen()):
            message = waiting.message
            if message.pid == watch.history.pids.get(message.rank):
                steps[message.rank] = message.step
            least_steps = min((steps.get(rank, 0) for rank in watch.history.pids), default=0)
            is_here = watch.folder.name_of(message.place) is not None
            is_saving = message.kind == "enter" and message.saves and is_here
            if message.role is Role.LOAD and is_here:
                wanted_steps = _STEPS_AGAIN
            has_trained = message.kind == "stepped" and least_steps >= wanted_steps
            is_enough = has_trained or (least_steps > 0 and is_saving)
            if is_enough and watch.is_safe_to_strike():
                return None
            waiting.answer()
    except HungError as error:
        return str(error)
    if watch.start.exit_code:
        return watch.last_error()
    return None if watch.history.steps else _NO_STEP
