"""One trial: start the job, inject a fault, start it again, and judge."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import msgspec

from ckptbench.analysis.schema import Fault
from ckptbench.commands.drill.job import powercut, retention
from ckptbench.commands.drill.job.causes import Scene
from ckptbench.commands.drill.job.crash import Crash
from ckptbench.commands.drill.job.evidence import EVIDENCE_FILE, TrialEvidence
from ckptbench.commands.drill.job.faults import PlannedFault, SkippedError
from ckptbench.commands.drill.job.folder import TrialFolder
from ckptbench.commands.drill.job.history import History
from ckptbench.commands.drill.job.hosts.cluster import Cluster
from ckptbench.commands.drill.job.judging import Judge
from ckptbench.commands.drill.job.messages import Waiting
from ckptbench.commands.drill.job.moments import Moment, moment_for
from ckptbench.commands.drill.job.sameness.turns import begin_alike
from ckptbench.commands.drill.job.verdict import checkpoint_of
from ckptbench.commands.drill.job.watch import HungError, Watch
from ckptbench.probe.call import Role
from ckptbench.probe.drill import MOST_WARM_UP_STEPS
from ckptbench.probe.stacks.advice import Problem
from ckptbench.specs.drill import POWER_CUT

_STEPS_AGAIN = 3
_NO_STEP = "it ends with no step"


class Trials:
    """Runs them one after another."""

    def __init__(
        self, cluster: Cluster, timeout_s: float, allowed: Sequence[str] | None, *, in_bucket: bool
    ) -> None:
        self._cluster, self._timeout_s = cluster, timeout_s
        self.histories: list[History] = []
        """That of each first start."""
        self.advice = Judge(self.histories, allowed, in_bucket=in_bucket)
        self.is_guarded, self.handles_sigterm = True, False
        self.has_another_command = False
        self.hosts: set[str] = set()
        self.moment: Moment | None = None
        """That of the latest trial."""

    def run(self, plan: PlannedFault, folder: TrialFolder) -> Fault:
        if plan.fault == POWER_CUT:
            powercut.check_knowable(folder)
        with self.first_start(folder, keeps_local_disks=True) as watch:
            self.moment = moment_for(plan, watch)
            before, crash = watch.history, Crash(watch, plan, self.moment)
            fault = crash.run()
        powercut.take_away(folder, crash.unwritten)
        evidence = self.evidence_of(plan.when, before, folder)
        evidence.cut = list(crash.unwritten)
        scene = self.restart(fault, evidence, folder)
        if plan.fault == "preempt":
            crash.judge_the_notice(fault, checkpoint_of(scene.verdict.step, before))
        if fault.has_failed:
            folder.write(EVIDENCE_FILE, json.dumps(msgspec.to_builtins(evidence)).encode())
        return fault

    @contextmanager
    def first_start(self, folder: TrialFolder, *, keeps_local_disks: bool) -> Iterator[Watch]:
        with self._started(folder, is_restart=False) as watch:
            self.histories.append(watch.history)
            if keeps_local_disks:
                watch.job.lost_hosts = lambda _: False
            yield watch
            ranks = list(watch.history.pids.values())
            self.hosts |= set(map(watch.job.host_of, ranks))
            self.handles_sigterm |= watch.job.any_handles_sigterm(ranks)

    def evidence_of(self, when: str, before: History, folder: TrialFolder) -> TrialEvidence:
        """Note what a fault has left."""
        return TrialEvidence(
            when=when,
            folder=folder.place,
            before=before.entries,
            left=folder.listing(),
            checked=folder.checkpoints([each.as_sibling for each in before.completed[:1]]),
            has_another_command=self.has_another_command,
            is_reproducible=any(begin_alike(each, before) for each in self.histories[:-1][:1]),
        )

    def restart(self, fault: Fault, evidence: TrialEvidence, folder: TrialFolder) -> Scene:
        """Start the job again, and add what it does to the evidence and to the fault."""
        with self._started(folder, is_restart=True) as watch:
            stop = _watch_restart(watch, self.histories[-1])
            evidence.after = list(watch.history.entries)
            evidence.error = stop if isinstance(stop, str) else None
            scene = self.judge(fault, evidence)
            if fault.when == "delete" and isinstance(stop, Waiting) and not fault.has_failed:
                stop.answer()
                fault.left_behind = retention.left_behind(watch, scene)
        if fault.left_behind:
            fault.cure = self.advice.fix(Problem.FORGETS_OLDER)
        restart = scene.restart
        if restart.first_step_end_s is not None and not restart.error:
            fault.load_s, fault.recovery_s = (
                restart.load_s,
                restart.first_step_end_s - watch.job.began_s,
            )
            fault.restart_s = max(fault.recovery_s - (restart.load_s or 0), 0)
        return scene

    def judge(self, fault: Fault, evidence: TrialEvidence) -> Scene:
        scene = evidence.judged()
        if evidence.error == _NO_STEP and scene.restart.has_applied:
            raise SkippedError("the job had no step left to train after it; give it more steps")
        self.advice.enter(fault, scene)
        return scene

    @contextmanager
    def _started(self, folder: TrialFolder, *, is_restart: bool) -> Iterator[Watch]:
        with self._cluster.start(folder, is_restart=is_restart) as job:
            watch = Watch(job, folder, self._timeout_s)
            yield watch
            watch.end()
            self.is_guarded &= job.is_guarded


def _watch_restart(watch: Watch, before: History) -> Waiting | str | None:
    """Let the job train a few steps, but not save, since its folder may be evidence.

    Until it loads, its steps may be a warm-up. Returns the message at which it waits, or else why
    it did not train.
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
            if (has_trained or (least_steps > 0 and is_saving)) and watch.is_safe_to_strike():
                return waiting
            waiting.answer()
    except HungError as error:
        return str(error)
    if watch.job.exit_code:
        return watch.last_error()
    return None if watch.history.steps else _NO_STEP
