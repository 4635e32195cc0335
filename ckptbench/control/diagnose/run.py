"""The order of a diagnosis: the curve, the ladder, the limit, the search and its confirmation."""

from contextlib import suppress

from ckptbench.analysis.limits import judge, shares_of_a_save
from ckptbench.analysis.schema import Diagnosis, Evidence, Finding, Result
from ckptbench.control.diagnose.curve import Curve
from ckptbench.control.diagnose.lab import PHASES, Clock, Lab, OutOfTime, mean_rate
from ckptbench.control.diagnose.ladder import Ladder
from ckptbench.control.diagnose.search import Search
from ckptbench.control.diagnose.settings import tunables_of, valid_part_bytes
from ckptbench.control.diagnose.sizing import Sizing
from ckptbench.control.launching import most_ranks
from ckptbench.control.observer import Observer
from ckptbench.control.runner import Runner
from ckptbench.launch.launcher import Launcher
from ckptbench.planning import diagnosis as planning
from ckptbench.planning.cases import Capacity, Planner
from ckptbench.planning.experiments import Experiments
from ckptbench.planning.request import Request
from ckptbench.units import MB, format_size

# The shares of the time until which the limit gets more rounds: in any case, and while in doubt.
_EVIDENCE_UNTIL, _DOUBT_UNTIL = 0.3, 0.7
_LEAST_ROUNDS, _USUAL_ROUNDS, _MOST_ROUNDS = 2, 3, 8


def diagnose(request: Request, observer: Observer, launcher: Launcher) -> Result:
    """Raises for bad input; whatever goes wrong after that is in the result."""
    clock, one_case = (
        Clock(observer, planning.time_limit_s(request)),
        planning.as_diagnosis(request),
    )
    planner = Planner(one_case)
    draft = planner.plan(Capacity.likely(launcher.size))
    for notice in (*draft.notices, *planning.ignored_in_diagnosis(request)):
        observer.notice(notice)
    with Runner("diagnose", one_case, clock, launcher) as runner:
        runner.start_fleet(most_ranks(request))
        runner.open_target(draft.cases[0])
        lab = Lab(runner, clock, Experiments(planner, runner.capacity()))
        inquiry = _Inquiry(lab)
        with suppress(OutOfTime):
            inquiry.hold()
        inquiry.diagnosis.options = planning.options_to_keep(request)
        inquiry.diagnosis.trials = len(lab.costs)
        runner.result.diagnosis = inquiry.diagnosis
    return runner.result


class _Inquiry:
    """Its `diagnosis` is sound at every moment, since the time may end at any."""

    def __init__(self, lab: Lab) -> None:
        self._lab, self._start = lab, tunables_of(lab.experiments.start.config)
        self._curve = Curve(lab, self._start)
        self._sizing = Sizing(lab, self._curve)
        save, load = (judge(Evidence()) for _ in PHASES)
        save.settings = load.settings = self._start
        self.diagnosis = Diagnosis(
            save=save,
            load=load,
            start=self._start,
            full_bytes=lab.experiments.full_bytes,
            time_limit_s=lab.clock.limit_s,
        )

    def hold(self) -> None:
        lab, curve, diagnosis = self._lab, self._curve, self.diagnosis
        lab.tell("measuring the rate against connections")
        curve.trace()
        pace = curve.pace_at(curve.connections)
        self._make_affordable(pace)
        lab.tell("sending the same bytes through each layer")
        ladder = Ladder(lab, curve, self._start, self._sizing.bytes_for([self._start], pace))
        for number in range(1, _MOST_ROUNDS + 1):
            ladder.climb()
            self._conclude(ladder)
            if number > 1:
                curve.repeat()
                self._conclude(ladder)
            if self._has("total-bandwidth"):
                curve.compare_hosts()
                self._conclude(ladder)
            if number >= _LEAST_ROUNDS and not self._wants_a_round(number):
                break
        lab.tell("searching for better settings")
        search = Search(lab, curve, self._sizing, ladder, self._start)
        try:
            search.climb(is_engine_bound=self._has("engine"))
            search.confirm(diagnosis.findings)
        finally:
            diagnosis.settings_tried = len(search.tried)
            diagnosis.notes += search.notes

    def _has(self, limit: str) -> bool:
        return any(each.limit == limit for each in self.diagnosis.findings.values())

    def _wants_a_round(self, done: int) -> bool:
        trials = 2 + len(self.diagnosis.save.evidence.ladder)
        if self._has("unclear"):
            return self._lab.has_time_for(trials, _DOUBT_UNTIL)
        return done < _USUAL_ROUNDS and self._lab.has_time_for(trials, _EVIDENCE_UNTIL)

    def _make_affordable(self, pace: float) -> None:
        """Halve the start's parts while a fair trial of them would take too long."""
        given = self._start
        while "part_size_bytes" in given and not self._sizing.is_affordable(self._start, pace):
            half = int(self._start["part_size_bytes"]) // 2
            smaller = self._start | {
                "part_size_bytes": valid_part_bytes(half, self._lab.experiments.start.config)
            }
            if self._sizing.fair_bytes(smaller) >= self._sizing.fair_bytes(self._start):
                break
            self._start = self.diagnosis.start = smaller
        if self._start != given:
            now, before = (format_size(int(s["part_size_bytes"])) for s in (self._start, given))
            self.diagnosis.notes.append(
                f"Parts of {before} take too long for this time limit, so the start had {now}."
            )

    def _conclude(self, ladder: Ladder) -> None:
        diagnosis, top = self.diagnosis, ladder.top
        diagnosis.save, diagnosis.load = (self._finding(ladder, phase) for phase in PHASES)
        diagnosis.ladder_bytes = top[-1].case.payload_bytes
        diagnosis.shares = shares_of_a_save(ladder.top_case)

    def _finding(self, ladder: Ladder, phase: str) -> Finding:
        evidence = self._curve.evidence(phase)
        ladder.add_to(evidence, phase)
        finding = judge(evidence)
        finding.settings, finding.mb_s = self._start, mean_rate(ladder.top, phase) / MB
        return finding
