"""Run a diagnosis in order: the curve, the ladder, the limit, the search and its confirmation."""

from contextlib import suppress

from ckptbench.analysis.schema import Diagnosis, Evidence, Finding, Result
from ckptbench.commands.diagnose import request as planning
from ckptbench.commands.diagnose.curve import FALL_FACTOR, Curve, RateFell
from ckptbench.commands.diagnose.experiments import Experiments
from ckptbench.commands.diagnose.jobsearch import diagnose_job
from ckptbench.commands.diagnose.lab import Clock, Lab, OutOfTime, mean_rate
from ckptbench.commands.diagnose.ladder import Ladder
from ckptbench.commands.diagnose.limits import (
    RATE_FELL,
    falls_short_of_the_storage,
    is_inconclusive,
    judge,
    shares_of_a_save,
)
from ckptbench.commands.diagnose.search import Search
from ckptbench.commands.diagnose.settings import in_framework, tunables_of
from ckptbench.commands.diagnose.sizing import Sizing
from ckptbench.launch.launcher import Launcher
from ckptbench.planning.cases import Capacity, CasePlan, Planner
from ckptbench.planning.climbing import PHASES
from ckptbench.planning.request import Request
from ckptbench.runner.launching import most_ranks
from ckptbench.runner.observer import Observer
from ckptbench.runner.runner import Runner
from ckptbench.units import MB, counted, format_size

# The usual rounds of evidence must end within this share of the time limit.
_EVIDENCE_UNTIL = 0.3
# Further rounds, for a limit that is still unclear, must end within this share.
_UNCLEAR_UNTIL = 0.7
_USUAL_ROUNDS, _MOST_ROUNDS, _HOST_ROUNDS = 3, 8, 3
_TRIALS_OF_A_SEARCH = 6
# The last check of the rate gets this many times what it takes where the rate has not fallen.
_LAST_CHECK_FACTOR = 2
_MUCH_SLOWER = "The storage became much slower"


def diagnose(request: Request, observer: Observer, launcher: Launcher) -> Result:
    """Diagnose one case. Bad input raises, and whatever goes wrong later is in the result."""
    clock = Clock(observer, planning.time_limit_s(request))
    one_case = planning.as_diagnosis(request)
    planner = Planner(one_case, one_case=True)
    draft = planner.plan(Capacity.likely(launcher.size))
    for notice in (*draft.notices, *planning.ignored_in_diagnosis(request)):
        observer.notice(notice)
    with Runner("diagnose", one_case, clock, launcher) as runner:
        runner.deadline_s = clock.last_moment_s
        runner.start_fleet(most_ranks(request))
        folder = runner.open_target(draft.cases[0])
        lab = Lab(runner, clock, Experiments(planner, runner.capacity()))
        if folder.keeps_deleted:
            lab.limit_leftovers(is_allowed=request.invocation.allow_leftovers)
        start = lab.experiments.start
        diagnosis = diagnose_job(lab) if _is_a_jobs_own_way(start) else diagnose_in(lab)
        diagnosis.options = planning.options_to_keep(request, folder.options, start.config.strategy)
        runner.result.diagnosis = diagnosis
    return runner.result


def _is_a_jobs_own_way(start: CasePlan) -> bool:
    """Tell whether a case saves as a job does, so that only its stack's own options can help."""
    config = start.config
    if config.engine_spec.is_ceiling:
        return False
    return bool(start.workload and start.workload.habits) or config.client_spec.is_for_frameworks


def diagnose_in(lab: Lab) -> Diagnosis:
    """Diagnose, and start again whenever the storage becomes slower, as when burst credit ends."""
    fall = None
    while True:
        inquiry = _Inquiry(lab)
        try:
            with suppress(OutOfTime):
                inquiry.run()
            break
        except RateFell as error:
            fall = error
            lab.clock.last_check_share = 0
            lab.tell(f"starting again. {error}")
            lab.forget_trials()
    diagnosis = inquiry.diagnosis
    diagnosis.trials = len(lab.trial_shares)
    if fall:
        diagnosis.notes.append(
            f"{fall} at one point, so the diagnosis started again and uses no earlier trial. "
            "Other load, a full cache or the end of burst credit can cause such a fall."
        )
        for finding in diagnosis.findings.values():
            if not finding.evidence.ladder:
                finding.doubt = RATE_FELL
    return diagnosis


def _needs_more_of_the_ladder(evidence: Evidence) -> bool:
    """Tell whether more rounds of the ladder could settle an unclear limit."""
    is_unsettled = is_inconclusive(evidence.engine_cost) or is_inconclusive(evidence.client_cost)
    return is_unsettled or falls_short_of_the_storage(evidence)


class _Inquiry:
    """One attempt at a diagnosis. Its `diagnosis` is always valid, as the time may end early."""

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

    def run(self) -> None:
        """Find the limit, search, and then check that the storage has not become slower."""
        clock = self._lab.clock
        try:
            ladder = self._find_the_limit()
        except OutOfTime:
            # Later rounds repeat earlier trials, so a far longer one shows that the rate fell.
            if self._could_be_overturned() and self._was_last_trial_far_longer():
                raise RateFell(_MUCH_SLOWER) from None
            raise
        if not self._could_be_overturned():
            self._search(ladder)
            return
        clock.last_check_share = _LAST_CHECK_FACTOR * self._curve.check_share
        if clock.is_up:
            return
        with suppress(OutOfTime):
            self._search(ladder)
        clock.last_check_share = 0
        had_time = clock.usable_share - clock.spent_share > FALL_FACTOR * self._curve.check_share
        try:
            self._curve.check_rate()
        except OutOfTime:
            if had_time:
                raise RateFell(_MUCH_SLOWER) from None
            raise

    def _could_be_overturned(self) -> bool:
        """Tell whether a fall in the rate could change a limit. It leaves a total cap as it is."""
        findings = self.diagnosis.findings.values()
        return any(finding.limit not in ("total-bandwidth", "unclear") for finding in findings)

    def _was_last_trial_far_longer(self) -> bool:
        *earlier, last = self._lab.trial_shares
        return last > FALL_FACTOR * max(earlier)

    def _search(self, ladder: Ladder) -> None:
        lab, diagnosis = self._lab, self.diagnosis
        lab.tell("searching for better settings")
        search = Search(lab, self._curve, self._sizing, ladder, self._start)
        try:
            search.climb(is_engine_bound=self._has_limit("engine"))
            search.confirm(diagnosis.findings)
        finally:
            diagnosis.settings_tried = len(search.tried)
            diagnosis.is_search_whole = search.is_whole
            for finding in diagnosis.findings.values():
                self._spell_out(finding)

    def _find_the_limit(self) -> Ladder:
        """Trace the curve, and then measure rounds until the limit is clear or the time is up."""
        lab, curve = self._lab, self._curve
        lab.tell("measuring throughput for each number of connections")
        curve.trace()
        expected_rate = curve.rate_at(curve.connections)
        self._scale_down(expected_rate)
        lab.tell("sending the same bytes through each layer")
        ladder = Ladder(
            lab, curve, self._start, self._sizing.bytes_for([self._start], expected_rate)
        )
        self._note_idle_threads()
        self._measure_round(ladder, with_ladder=True)
        for number in range(2, _MOST_ROUNDS + 1):
            if self._is_usual_round(number):
                self._measure_round(ladder, with_ladder=True)
            elif self._can_settle_a_limit():
                with_ladder = any(map(_needs_more_of_the_ladder, self._unclear_evidence()))
                self._measure_round(ladder, with_ladder=with_ladder)
            else:
                break
        if self._has_limit("total-bandwidth"):
            for _ in range(_HOST_ROUNDS):
                curve.compare_hosts()
                self._conclude(ladder)
        return ladder

    def _is_usual_round(self, number: int) -> bool:
        """Tell whether this round is measured even if the limit seems clear."""
        trials = 2 + len(self.diagnosis.save.evidence.ladder)
        if number <= _USUAL_ROUNDS and self._lab.has_time_for(trials, _EVIDENCE_UNTIL):
            return True
        return number == 2 and self._has_limit("engine")  # One slow sync could be the cause.

    def _can_settle_a_limit(self) -> bool:
        """Tell whether a limit is unclear, and another round could settle it in time."""
        lab = self._lab
        # If too little time is left for a search, spend it on the unclear limit.
        if not lab.has_time_for(2, _UNCLEAR_UNTIL) and lab.has_time_for(_TRIALS_OF_A_SEARCH):
            return False
        return any(
            _needs_more_of_the_ladder(evidence) or is_inconclusive(evidence.scaling)
            for evidence in self._unclear_evidence()
        )

    def _unclear_evidence(self) -> list[Evidence]:
        findings = self.diagnosis.findings.values()
        return [finding.evidence for finding in findings if finding.limit == "unclear"]

    def _measure_round(self, ladder: Ladder, *, with_ladder: bool) -> None:
        """Measure a round. The curve's probes come last, as they show whether the rate fell."""
        if with_ladder:
            ladder.climb()
        self._curve.repeat()
        self._conclude(ladder)

    def _note_idle_threads(self) -> None:
        config, in_flight = self._lab.experiments.start.config, self._curve.connections
        if "concurrency" in self._start and in_flight < config.concurrency:
            self.diagnosis.notes.append(
                f"Each rank's checkpoint has only {counted(in_flight, 'request')}, so no more "
                f"are in flight with --concurrency {config.concurrency}."
            )

    def _has_limit(self, limit: str) -> bool:
        return any(each.limit == limit for each in self.diagnosis.findings.values())

    def _scale_down(self, expected_rate: float) -> None:
        """Start from smaller parts if the user's would take too long, and note that."""
        given = self.diagnosis.start
        self._start = self._sizing.scaled_down(given, expected_rate)
        if self._start != given:
            now = format_size(int(self._start["part_size_bytes"]))
            before = format_size(int(given["part_size_bytes"]))
            self.diagnosis.notes.append(
                f"To fit the time limit, parts of {now} were used instead of your parts of "
                f"{before}."
            )

    def _spell_out(self, finding: Finding) -> None:
        """Give a finding's settings at full size, and as the user's libraries spell them."""
        given, config = self.diagnosis.start, self._lab.experiments.start.config
        if finding.confirmed:
            finding.settings = self._sizing.scaled_up(finding.settings, self._start, given)
            finding.in_framework = in_framework(finding.settings, given, config)
        else:
            finding.settings = given

    def _conclude(self, ladder: Ladder) -> None:
        """Update the diagnosis from all rounds so far."""
        diagnosis, top = self.diagnosis, ladder.top
        if not top:
            return
        diagnosis.save, diagnosis.load = (self._finding(ladder, phase) for phase in PHASES)
        diagnosis.ladder_bytes = top[-1].case.payload_bytes
        diagnosis.shares = shares_of_a_save(ladder.top_case)

    def _finding(self, ladder: Ladder, phase: str) -> Finding:
        evidence = self._curve.evidence(phase)
        ladder.add_to(evidence, phase)
        finding = judge(evidence)
        finding.settings, finding.mb_s = self.diagnosis.start, mean_rate(ladder.top, phase) / MB
        return finding
