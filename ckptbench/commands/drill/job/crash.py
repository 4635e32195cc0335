"""The first start of a trial: let the job train until the moment, and strike."""

import time
from collections.abc import Iterator
from contextlib import suppress

from ckptbench.analysis.schema import Fault
from ckptbench.commands.drill.job import powercut
from ckptbench.commands.drill.job.faults import PLACEHOLDER, PlannedFault, SkippedError
from ckptbench.commands.drill.job.messages import Message, Waiting
from ckptbench.commands.drill.job.moments import Decision, Moment
from ckptbench.commands.drill.job.trialsave import TrialSave
from ckptbench.commands.drill.job.watch import Heard, HungError, Watch
from ckptbench.errors import CommandError, UsageError
from ckptbench.probe.stacks import STACKS
from ckptbench.specs.drill import POWER_CUT, SLURM
from ckptbench.units import counted, format_duration

_LONGEST_DELAY_S = 3.0
_RAISE_IT = "raise --hang-timeout if it needs longer"
_NO_PROBE = (
    "It may not train with a torch optimizer, or compile that optimizer's step, or start Python "
    "with -E, -I or a PYTHONPATH of its own"
)


class Crash:
    def __init__(self, watch: Watch, plan: PlannedFault, moment: Moment) -> None:
        self._watch, self._plan = watch, plan
        self._job, self._history = watch.job, watch.history
        self._moment = moment
        self._limited: set[int] = set()
        self._held: list[Heard] = []
        self._saved_s, self._saves = time.monotonic(), 0
        self._saved_before_notice: list[TrialSave] = []
        self._deadline_s = 0.0
        self.unwritten: dict[str, int] = {}
        """For each file that a power cut shortens, the bytes that had reached the device."""

    def run(self) -> Fault:
        """Return once the job is struck. What is left of it ends with its `Start`."""
        self.await_the_moment()
        plan = self._plan
        fault = Fault(step=self._history.steps, rank=plan.rank, kind=plan.fault, when=plan.when)
        if plan.fault == "preempt":
            self._preempt()
        elif plan.host is not None:
            self._lose_a_host(fault, plan.host)
        elif plan.fault == "exception" or plan.rank is not None:
            fault.rank = max(self._history.pids) if plan.rank is None else plan.rank
            self._strike_one_rank(fault, fault.rank)
        self._job.freeze()
        fault.step = self._history.steps
        if plan.fault == POWER_CUT:  # Before the kill, since closing a file may write it out.
            self.unwritten = powercut.unwritten_in(self._watch.folder)
        return fault

    def judge_the_notice(self, fault: Fault, resumed_from: TrialSave | None) -> None:
        """A save was in time if it was completed, or if the job came back from it."""
        saved = [
            each
            for each in (*self._history.completed, resumed_from)
            if each and each not in self._saved_before_notice
        ]
        fault.saved_in_time = bool(saved)
        if saved and saved[0].ended_s:
            fault.margin_s = self._deadline_s - saved[0].ended_s

    def await_the_moment(self) -> None:
        try:
            self._listen_until_the_moment()
        except HungError as error:
            raise CommandError(f"the job hangs: {error}; {_RAISE_IT}", self._job.output) from None

    def _listen_until_the_moment(self) -> None:
        for heard in self._watch.listen():
            if heard and heard[0].message.kind == "died":
                if heard[0].message.pid in self._moment.limits:
                    self._check_that_it_was_saving()
                    return
            elif heard:
                self._held.append(heard)
            if self._is_the_moment():
                return
        self._raise_for_its_end()

    def _is_the_moment(self) -> bool:
        for heard in list(self._held):
            waiting, message = heard[0], heard[0].message
            decision = self._decide(heard)
            if decision is Decision.STRIKE and self._watch.is_safe_to_strike():
                return True
            if message.kind == "step":
                self._check_progress()
            if decision is not Decision.HOLD:
                self._held.remove(heard)
                self._answer(waiting)
        return False

    def _answer(self, waiting: Waiting) -> None:
        pid = waiting.message.pid
        limit = self._moment.limits.get(pid)
        if limit and not self._watch.is_safe_to_strike():
            limit = None
        if limit or pid in self._limited:
            self._job.limit(pid, limit)
            self._limited.add(pid)
        waiting.answer(is_limited=limit is not None)

    def _decide(self, heard: Heard) -> Decision:
        waiting, checkpoint = heard
        message = waiting.message
        if self._is_delayed(message):
            return Decision.HOLD
        if message.kind == "step" and any(self._is_delayed(each.message) for each, _ in self._held):
            return Decision.GO
        if message.kind == "enter" and message.saves and not message.in_background:
            # A small job may outrun its background saves, and would then complete none in time.
            for each in self._history.saves:
                goes_on_alone = each.in_background and not each.needs_training_loop
                if each is not checkpoint and each.is_in_flight and goes_on_alone:
                    return Decision.HOLD
        return self._moment.decide(message, checkpoint)

    def _is_delayed(self, message: Message) -> bool:
        """Keep a thread's save waiting for one step, as slow storage would.

        That shows whether it saves a copy. The drill's own pauses would otherwise hide the race.
        """
        is_a_threads = message.kind == "enter" and message.saves and message.in_background
        if not (is_a_threads and message.is_outermost and STACKS[message.stack].is_plain):
            return False
        is_recent = time.monotonic() - message.at_s < _LONGEST_DELAY_S
        return is_recent and 0 < self._history.steps <= message.step

    def _check_progress(self) -> None:
        """Give up, if at all, while the job is at a step, and so in no save."""
        history, rank = self._history, self._plan.rank
        if len(history.completed) != self._saves:
            self._saved_s, self._saves = time.monotonic(), len(history.completed)
        if history.completed and rank is not None and rank not in history.pids:
            raise UsageError(f"--crash-rank {rank}: the ranks are 0 to {max(history.pids)}")
        self._moment.check_patience()
        is_late = time.monotonic() - self._saved_s > self._watch.timeout_s
        if is_late and history.steps >= self._plan.first_step and self._watch.is_safe_to_strike():
            raise UsageError(
                f"the job reached step {history.steps:,}, and saved nothing in {PLACEHOLDER} for "
                f"{format_duration(self._watch.timeout_s)}. Make it save every few steps, or "
                f"{_RAISE_IT}"
            )

    def _check_that_it_was_saving(self) -> None:
        self._job.freeze()
        is_seen = any(each.is_in_flight for each in self._history.saves)
        if not (is_seen or self._history.changed_files(self._watch.folder.listing())):
            raise SkippedError("the job writes a large file elsewhere between its steps")

    def _raise_for_its_end(self) -> None:
        history, job = self._history, self._job
        if job.exit_code:
            where = f"after step {history.steps:,}" if history.steps else "before its first step"
            message = f"the job failed by itself {where}: {self._watch.last_error()}"
            raise CommandError(message, job.output)
        if not history.steps:
            raise UsageError(f"the job ended, and no training step was seen. {_NO_PROBE}")
        self._watch.note_own_exit()
        steps = counted(history.steps, "step")
        if not history.completed:
            raise UsageError(f"the job ended after {steps}, and saved nothing in {PLACEHOLDER}")
        if self._plan.when == "delete":
            raise SkippedError(self._moment.why_not())
        saves = counted(len(history.completed), "save")
        raise SkippedError(f"the job ended before that moment, after {steps} and {saves}")

    def _lose_a_host(self, fault: Fault, number: int) -> None:
        pids = [pid for _, pid in sorted(self._history.pids.items())]
        hosts = list(dict.fromkeys(map(self._job.host_of, pids)))
        if number >= len(hosts):
            raise UsageError(f"--crash-host {number}: the job has {counted(len(hosts), 'host')}")
        fault.host = number
        self._job.lost_hosts = hosts[number].__eq__
        self._job.kill_host(hosts[number])
        self._await_the_others(fault, None)

    def _strike_one_rank(self, fault: Fault, rank: int) -> None:
        pid = self._history.pids[rank]
        if self._plan.fault != "exception":
            self._job.kill([pid])
        self._await_the_others(fault, pid if self._plan.fault == "exception" else None)

    def _await_the_others(self, fault: Fault, raising_pid: int | None) -> None:
        """Leave the other ranks to the job's launcher, and wait until it ends or restarts them."""
        struck_s, pids = time.monotonic(), dict(self._history.pids)
        owes_error = raising_pid is not None
        with suppress(HungError):
            for waiting, _ in self._held_and_later():
                message = waiting.message
                if message.kind == "step" and message.pid not in pids.values():
                    break
                raises = owes_error and message.pid == raising_pid
                owes_error &= not raises
                waiting.answer(raises=raises)
                if time.monotonic() - struck_s > self._watch.timeout_s:
                    break
            if self._job.exit_code is not None:
                fault.detect_s = time.monotonic() - struck_s

    def _held_and_later(self) -> Iterator[Heard]:
        yield from self._held
        yield from filter(None, self._watch.listen())

    def _preempt(self) -> None:
        """Send SIGTERM as the scheduler does, and give the job its notice to end in."""
        history, job = self._history, self._job
        ranks, begun_saves = set(history.pids.values()), len(history.saves)
        self._saved_before_notice = history.completed
        to_all_processes = self._plan.scheduler == SLURM
        self._deadline_s = time.monotonic() + self._plan.grace_s
        job.give_notice(ranks, to_all_processes=to_all_processes)
        for waiting, _ in self._held:
            waiting.answer()
        # A container ends with its first process.
        self._watch.outlasts_command = ranks if to_all_processes else set()
        ended_well: set[int] = set()
        with suppress(HungError):
            for heard in self._watch.listen():
                if time.monotonic() > self._deadline_s and self._watch.is_safe_to_strike():
                    return
                if heard:
                    message = heard[0].message
                    if message.kind == "exit" and not message.error:
                        ended_well.add(message.pid)
                    heard[0].answer()
        # The signal itself may have ended a save that it met, just before its rename.
        if ranks <= ended_well and len(history.saves) > begun_saves:
            self._watch.note_own_exit()
