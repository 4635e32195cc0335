"""Restart a job from each distinct state that a crash in one save can leave."""

import json
import math
import time
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from pathlib import Path

import msgspec
from msgspec import structs

from ckptbench.analysis.schema import Fault, SkippedFault
from ckptbench.commands.drill.job import powercut
from ckptbench.commands.drill.job.crash import Crash
from ckptbench.commands.drill.job.crashpoints.capture import Capture, Cycle
from ckptbench.commands.drill.job.crashpoints.merging import Tried, is_moot, twin_of
from ckptbench.commands.drill.job.crashpoints.points import (
    CrashPoint,
    Priority,
    kill_points,
    power_points,
)
from ckptbench.commands.drill.job.crashpoints.states import Stash
from ckptbench.commands.drill.job.evidence import EVIDENCE_FILE
from ckptbench.commands.drill.job.faults import PlannedFault, SkippedError
from ckptbench.commands.drill.job.folder import TrialFolder
from ckptbench.commands.drill.job.history import History
from ckptbench.commands.drill.job.trial import Trials
from ckptbench.errors import UsageError
from ckptbench.specs.drill import EVERY, POWER_CUT
from ckptbench.units import format_duration, listed

_FIRST_RANK_LAGS = "-lagging"
_MOST_CYCLES = 3


class Explorer:
    def __init__(
        self,
        trials: Trials,
        plan: PlannedFault,
        folder: TrialFolder,
        deadline_s: float,
        tell: Callable[[str], None],
    ) -> None:
        self._trials, self._plan, self._folder = trials, plan, folder
        self._deadline_s, self._tell = deadline_s, tell
        self.skipped: list[SkippedFault] = []
        self._restarts_s: list[float] = []
        self._kept: dict[object, Path] = {}
        """For each cause of a failure, a copy of the first state that showed it."""

    def run(self) -> Iterator[Fault]:
        if self._folder.is_bucket:
            raise SkippedError("a bucket's states cannot be kept; give a folder as the target")
        wanted = self._plan.point
        needs_second_run = bool(wanted and wanted.endswith(_FIRST_RANK_LAGS))
        try:
            if not needs_second_run:
                needs_second_run = yield from self._explore(lags_first_rank=False)
            if needs_second_run:
                yield from self._explore(lags_first_rank=True)
        finally:
            for copy in self._kept.values():
                copy.rename(Path(self._folder.place, copy.suffix[1:].replace("_", ".")))

    def _explore(self, *, lags_first_rank: bool) -> Generator[Fault, None, bool]:
        """Returns whether another rank changes anything, and so must get ahead of rank 0 too."""
        place = Path(self._folder.place)
        with closing(Stash(place, place.with_name(f"{place.name}.kept"))) as stash:
            history, capture, cycle = self._capture(stash, lags_first_rank)
            points = self._points(cycle, capture.lagging_rank, lags_first_rank)
            yield from self._try_each(points, history, cycle, stash)
            stash.clear()
        others = [each.call.kind for each in cycle.operations if each.rank == capture.lagging_rank]
        return bool(set(others) - {"sync"}) and self._plan.when == EVERY and not self._plan.point

    def _capture(self, stash: Stash, lags_first_rank: bool) -> tuple[History, Capture, Cycle]:
        most_cycles = _MOST_CYCLES if self._plan.when == EVERY else 1
        with self._trials.first_start(self._folder, keeps_local_disks=False) as watch:
            if not watch.job.is_guarded:
                raise SkippedError("this host cannot pause the job's system calls")
            capture = Capture(
                self._plan, watch, stash, lags_first_rank=lags_first_rank, most_cycles=most_cycles
            )
            try:
                Crash(watch, self._plan, capture).await_the_moment()
            except SkippedError:  # The job has ended, perhaps after its second save.
                capture.follow_saves()
                if not capture.cycle:
                    raise
        assert capture.cycle
        return watch.history, capture, capture.cycle

    def _points(
        self, cycle: Cycle, lagging_rank: int | None, lags_first_rank: bool
    ) -> list[CrashPoint]:
        plan, points = self._plan, list(kill_points(cycle, lagging_rank))
        if lags_first_rank:
            own = (each for each in points if each.rank == lagging_rank)
            points = [each._replace(name=each.name + _FIRST_RANK_LAGS) for each in own]
        elif plan.when != EVERY:
            return [
                each
                for each in points
                if each.priority is Priority.LAST_FILE and _is_in_place(each, cycle)
            ]
        elif plan.fault != "kill":
            points = [] if plan.fault == POWER_CUT else points
            points += self._power_points(cycle)
        if plan.point:
            names = [each.name for each in points]
            if plan.point not in names:
                raise UsageError(
                    f"this save has no crash point {plan.point}; it has {listed(names, 40)}"
                )
            return [points[names.index(plan.point)]]
        return sorted(points, key=lambda each: each.priority)

    def _power_points(self, cycle: Cycle) -> list[CrashPoint]:
        try:
            powercut.check_is_local(self._folder)
        except SkippedError as error:
            self.skipped.append(SkippedFault(kind=POWER_CUT, when=EVERY, why=str(error)))
            return []
        return list(power_points(cycle))

    def _try_each(
        self, points: list[CrashPoint], history: History, cycle: Cycle, stash: Stash
    ) -> Iterator[Fault]:
        assert cycle.end
        tried: list[Tried] = []
        for number, point in enumerate(points):
            if is_moot(point, tried):
                continue
            if twin := twin_of(point, tried, cycle.end):
                yield self._as_its_twin(point, twin, cycle)
            elif tried and time.monotonic() + self._usual_s > self._deadline_s:
                why = "--time-limit had passed"
                self.skipped.append(
                    SkippedFault(
                        kind=point.kind,
                        when=EVERY,
                        why=why,
                        crash_point=point.name,
                        where=point.where,
                    )
                )
            else:
                left = sum(not twin_of(each, tried, cycle.end) for each in points[number:])
                estimate = (
                    f", at most {format_duration(math.ceil(left * self._usual_s))} left"
                    if tried
                    else ""
                )
                self._tell(f"  [{number + 1}/{len(points)}{estimate}] {point.kind} {point.where}")
                tried.append(self._try(point, history, cycle, stash))
                self._tell(f"    {tried[-1].fault.outcome}")
                yield tried[-1].fault

    @property
    def _usual_s(self) -> float:
        return sum(self._restarts_s) / max(len(self._restarts_s), 1)

    def _try(self, point: CrashPoint, history: History, cycle: Cycle, stash: Stash) -> Tried:
        began_s, state = time.monotonic(), point.state
        stash.restore(state)
        evidence = self._trials.evidence_of(self._plan.when, history, self._folder)
        stash.set_times(state)
        evidence = structs.replace(evidence, **_particulars(point, cycle))
        fault = _fault_at(point, self._plan.when)
        self._trials.restart(fault, evidence, self._folder)
        tried = Tried(point, evidence, fault, stash.files_read(state))
        self._restarts_s.append(time.monotonic() - began_s)
        if fault.has_failed and (fault.outcome, fault.cure) not in self._kept:
            place = Path(self._folder.place)
            copy = place.with_name(f"{place.name}.{point.name.replace('.', '_')}")
            stash.restore(state, f"../{copy.name}")
            (copy / EVIDENCE_FILE).write_text(json.dumps(msgspec.to_builtins(evidence)))
            self._kept[fault.outcome, fault.cure] = copy
            fault.evidence = str(place / point.name)
        return tried

    def _as_its_twin(self, point: CrashPoint, twin: Tried, cycle: Cycle) -> Fault:
        fault = _fault_at(point, self._plan.when)
        fault.same_as = twin.point.name
        if twin.fault.has_failed and point.state.nodes != twin.point.state.nodes:
            own = {
                name: getattr(fault, name)
                for name in ("kind", "rank", "crash_point", "where", "same_as")
            }
            return structs.replace(twin.fault, **own, evidence=None)
        # The job may have owed a newer checkpoint here than it did there.
        self._trials.judge(fault, structs.replace(twin.evidence, **_particulars(point, cycle)))
        return fault


def _fault_at(point: CrashPoint, when: str) -> Fault:
    return Fault(
        step=0,
        rank=point.rank,
        kind=point.kind,
        when=when,
        crash_point=point.name,
        where=point.where,
    )


def _particulars(point: CrashPoint, cycle: Cycle) -> dict[str, object]:
    assert cycle.end
    new = {n: node for n, node in cycle.end.nodes.items() if cycle.start.nodes.get(n) != node}
    return {
        "crashed_at": point.entries,
        "left": point.state.listing,
        "cut": list(point.cut),
        "forgotten": list(point.forgotten),
        "lacking": sorted(
            name for name, node in new.items() if point.state.nodes.get(name) != node
        ),
    }


def _is_in_place(point: CrashPoint, cycle: Cycle) -> bool:
    """Tell whether any new file has its final name already. A resume ignores the others."""
    assert cycle.end
    new = cycle.end.listing.keys() - cycle.start.nodes.keys()
    return not new.isdisjoint(point.state.nodes)
