"""Try what a replayed job's stack offers, one change after another, and confirm those that gain."""

import math
import statistics
from collections.abc import Sequence
from contextlib import suppress

from ckptbench.analysis.comparison.rounds import Pairing, in_turn
from ckptbench.analysis.schema import (
    Change,
    Diagnosis,
    Evidence,
    Finding,
    JobDiagnosis,
    Ratio,
    Trialled,
    Tunables,
)
from ckptbench.commands.diagnose.confirming import confirming_rounds, is_confirmed
from ckptbench.commands.diagnose.experiments import PLAIN
from ckptbench.commands.diagnose.lab import Lab, OutOfTime, TrialFailed
from ckptbench.commands.diagnose.offers import can_be_combined, settings_of, setup_of, with_offer
from ckptbench.errors import UsageError
from ckptbench.jobs.advice import advice_of, offers_for
from ckptbench.planning.cases import CasePlan
from ckptbench.planning.config import Config
from ckptbench.probe.stacks.advice import Offer, lines_of
from ckptbench.units import MB, MIB

_FIRST_BYTES = 16 * MIB
# The job's own trial, with its warm-up and its load, may take this share of the time limit.
_TRIAL_SHARE = 0.07
_LEAST_GAIN, _LEAST_GAIN_S = 1.15, 0.005
_CLEAR_GAIN = 2.0
# A change may make the stall, the time until durable or the resume this much longer.
_MOST_LOSS, _MOST_LOSS_S = 1.3, 0.05
_LEAST_ROUNDS, _MOST_ROUNDS = 2, 4
_GAINS = ("stall_s", "load_s")
_NO_TIME, _NEEDLESS = "no time was left", "it adds too little to the others"
_NOT_SOUGHT = "a diagnosis of a job tries changes to it, and does not look for a bottleneck"
_NOUNS = {"stall_s": "the stall", "save_s": "the time until durable", "load_s": "a resume"}


def diagnose_job(lab: Lab) -> Diagnosis:
    search = _JobSearch(lab)
    with suppress(OutOfTime):
        search.run()
    search.diagnosis.trials = len(lab.trial_shares)
    return search.diagnosis


class _JobSearch:
    def __init__(self, lab: Lab) -> None:
        self._lab, self._job = lab, lab.experiments.start.config
        self._size_bytes = float(min(_FIRST_BYTES, lab.experiments.full_bytes))
        start = lab.experiments.start
        self._habits = start.workload.habits if start.workload else None
        self._setup = setup_of(self._job, self._habits, lab.experiments.full_bytes)
        self._kept: list[Offer] = []
        self._changes: dict[str, Change] = {}
        self._gains_s: dict[str, float] = {}
        """What each change gained when it was added."""
        self._found = JobDiagnosis(engine=(self._habits and self._habits.stack) or self._job.engine)
        self._found.findings = dict(self._habits.findings) if self._habits else {}
        save, load = (Finding(doubt=_NOT_SOUGHT, evidence=Evidence()) for _ in range(2))
        self.diagnosis = Diagnosis(
            save=save,
            load=load,
            job=self._found,
            full_bytes=lab.experiments.full_bytes,
            time_limit_s=lab.clock.limit_s,
        )

    def run(self) -> None:
        self._lab.tell("measuring the job as it is")
        best = self._found.today = self._size_the_trials()
        self.diagnosis.ladder_bytes = self._plan("today", {}).work.payload_bytes()
        self._lab.tell("measuring the storage's ceiling")
        self._found.ceiling = self._measure("ceiling", PLAIN)
        self.diagnosis.is_search_whole = True
        self._note_what_is_unknown()
        for offer in offers_for(self._setup):
            if offer.is_open(self._config_with(settings_of(self._kept))):
                best = self._try(offer, best)
        self._drop_what_does_not_pay()
        if self._kept:
            self._lab.tell("confirming the changes against the unchanged job")
            self._confirm()

    def _note_what_is_unknown(self) -> None:
        setup, habits = self._setup, self._habits
        is_partial = advice_of(setup.stack).usual_traits and not (habits and habits.traits)
        if habits and (is_partial or not habits.versions):
            self.diagnosis.notes.append(
                "This workload does not say how the job is set up, so changes that depend on "
                "the setup were not tried. Record the job again to try them."
            )

    def _size_the_trials(self) -> Trialled:
        """Grow the job's trial towards its full size, as far as the time limit allows."""
        lab = self._lab
        most_bytes = min(lab.experiments.full_bytes, lab.most_bytes)
        while True:
            times = self._measure("today", {})
            room = _TRIAL_SHARE * lab.clock.limit_s / (2 * times.save_s + times.load_s)
            if self._size_bytes >= most_bytes or room < 2:
                return times
            self._size_bytes = min(self._size_bytes * room, most_bytes)

    def _try(self, offer: Offer, best: Trialled) -> Trialled:
        change = self._changes[offer.name] = Change(name=offer.name, lines=[], price=offer.price)
        self._found.changes.append(change)
        if not self._lab.has_time_for(1 + 2 * _LEAST_ROUNDS):
            change.why_not, self.diagnosis.is_search_whole = _NO_TIME, False
            return best
        self._lab.tell(f"trying {offer.name}")
        more = with_offer(self._kept, offer, self._config_with)
        try:
            times = change.times = self._measure("trial", settings_of(more))
            if _is_in_doubt(offer, times, best) and self._lab.has_time_for(4 * _LEAST_ROUNDS):
                without, with_it = self._in_rounds(self._kept, more, _LEAST_ROUNDS)
                best, change.times = _medians([best, *without]), _medians([times, *with_it])
        except (TrialFailed, UsageError) as error:
            change.why_not = str(error)
            return best
        self.diagnosis.settings_tried += 1
        change.why_not = _why_not(offer, change.times, best)
        if change.why_not:
            return best
        self._gains_s[offer.name] = max(
            getattr(best, name) - getattr(change.times, name) for name in offer.improves
        )
        self._keep(more, f"replaced by {offer.name}")
        return change.times

    def _drop_what_does_not_pay(self) -> None:
        """Take each change out in turn, the least useful first, and see whether it is missed.

        A later change can make an earlier one needless. A single one is left to `_confirm`.
        """
        for offer in sorted(self._kept, key=lambda each: self._gains_s[each.name]):
            rest = [each for each in self._kept if each is not offer]
            if not rest or not can_be_combined(rest, self._config_with):
                continue
            if not self._lab.has_time_for(4 * _LEAST_ROUNDS):
                self.diagnosis.is_search_whole = False
                self._keep(rest, _NO_TIME)
                continue
            self._lab.tell(f"checking that the job needs {offer.name}")
            without, with_it = self._in_rounds(rest, self._kept, _LEAST_ROUNDS)
            rounds = zip(with_it, without, strict=True)
            if not all(_has_gained(offer, times, before) for times, before in rounds):
                self._keep(rest, _NEEDLESS)

    def _keep(self, offers: list[Offer], why_not_the_others: str) -> None:
        """Recommend just these changes. The code of one can depend on the others."""
        for offer in self._kept:
            change = self._changes[offer.name]
            change.is_kept, change.why_not, change.lines = False, why_not_the_others, []
        self._kept, config = offers, self._config_with(settings_of(offers))
        for offer in offers:
            change = self._changes[offer.name]
            change.is_kept, change.why_not = True, None
            change.lines = lines_of(offer.code(config, self._setup))

    def _in_rounds(
        self, first: Sequence[Offer], second: Sequence[Offer], rounds: int
    ) -> tuple[list[Trialled], list[Trialled]]:
        """Measure two combinations in turn, so that no single trial decides between them."""
        sides = {"first": settings_of(first), "second": settings_of(second)}
        times: dict[str, list[Trialled]] = {name: [] for name in sides}
        for index in range(rounds):
            for name in in_turn(list(sides), index):
                times[name].append(self._measure("trial", sides[name]))
        return times["first"], times["second"]

    def _confirm(self) -> None:
        sides: dict[str, Tunables] = {"today": {}, "changed": settings_of(self._kept)}
        rounds: dict[str, list[Trialled]] = {name: [] for name in sides}
        try:
            for order in confirming_rounds(self._lab, list(sides), _MOST_ROUNDS):
                for name in order:
                    rounds[name].append(self._measure(name, sides[name], keep=True))
        finally:
            if all(rounds.values()):
                self._enter(rounds["today"], rounds["changed"])

    def _enter(self, before: Sequence[Trialled], after: Sequence[Trialled]) -> None:
        found = self._found
        found.today, found.changed = _medians(before), _medians(after)
        if _loss(found.changed, found.today):
            return
        improved = {name for offer in self._kept for name in offer.improves}
        found.stall_gain, found.load_gain = (
            _confirmed(before, after, name) if name in improved else None for name in _GAINS
        )
        if not (found.stall_gain or found.load_gain):
            return
        size_mb = self.diagnosis.ladder_bytes / MB
        for finding, gain, seconds in (
            (self.diagnosis.save, found.stall_gain, found.changed.save_s),
            (self.diagnosis.load, found.load_gain, found.changed.load_s),
        ):
            finding.settings, finding.confirmed = settings_of(self._kept), gain
            finding.gain, finding.mb_s = gain.value if gain else 1.0, size_mb / seconds
            finding.other_phase = 1.0
            finding.in_framework = [line for c in found.changes if c.is_kept for line in c.lines]

    def _config_with(self, settings: Tunables) -> Config:
        return self._plan("trial", settings).config

    def _plan(self, name: str, settings: Tunables | dict[str, str]) -> CasePlan:
        changes: dict[str, object] = dict(settings)
        if settings.keys() & {"engine", "client"}:  # Those bring their own defaults.
            changes = {"part_size_bytes": 0, **changes}
        if settings is PLAIN:
            changes["client"] = None
        # `_measure` allows for the job's pace. To wait for it would take the time of other trials.
        return self._lab.experiments.own(name, changes | {"interval_s": None}, self._size_bytes)

    def _measure(
        self, name: str, settings: Tunables | dict[str, str], *, keep: bool = False
    ) -> Trialled:
        plan = self._plan(name, settings)
        today = self._found.today
        rate = plan.work.payload_bytes() / (today.save_s + today.load_s) if today else 0
        trial = self._lab.measure(plan, expected_rate=rate, keep=keep)
        saves = trial.case.measured_saves
        stall_s = statistics.median(save.stall_s for save in saves)
        if not plan.config.strategy_spec.blocks:
            own_s = (
                save.durable_s - (0 if plan.config.syncs else save.sync_s or 0) for save in saves
            )
            stall_s = max(stall_s, statistics.median(own_s) - self._between_s())
        return Trialled(stall_s=stall_s, save_s=trial.seconds("save"), load_s=trial.seconds("load"))

    def _between_s(self) -> float:
        """The job's training between two saves, shrunk as its checkpoint is."""
        habits = self._habits
        if not habits or habits.between_s is None:
            return math.inf
        return habits.between_s * self._size_bytes / self._lab.experiments.full_bytes


def _why_not(offer: Offer, times: Trialled, best: Trialled) -> str | None:
    if loss := _loss(times, best):
        return f"it made {_NOUNS[loss]} longer"
    return None if _has_gained(offer, times, best) else "it gained too little"


def _is_in_doubt(offer: Offer, times: Trialled, before: Trialled) -> bool:
    """Tell whether noise could have made its gain, or the loss that speaks against that gain."""
    is_clear = _has_gained(offer, times, before, _CLEAR_GAIN) and not _loss(times, before)
    return _has_gained(offer, times, before) and not is_clear


def _has_gained(
    offer: Offer, times: Trialled, before: Trialled, least: float = _LEAST_GAIN
) -> bool:
    for name in offer.improves:
        before_s, after_s = getattr(before, name), getattr(times, name)
        if before_s > max(least * after_s, after_s + _LEAST_GAIN_S):
            return True
    return False


def _loss(times: Trialled, before: Trialled) -> str | None:
    for name in _NOUNS:
        if getattr(times, name) > _MOST_LOSS * getattr(before, name) + _MOST_LOSS_S:
            return name
    return None


def _medians(rounds: Sequence[Trialled]) -> Trialled:
    return Trialled(**{n: statistics.median(getattr(each, n) for each in rounds) for n in _NOUNS})


def _confirmed(before: Sequence[Trialled], after: Sequence[Trialled], name: str) -> Ratio | None:
    """The paired rounds confirm a gain. Its value is that of the medians, which are printed."""
    old_s, new_s = ([max(getattr(each, name), 1e-6) for each in side] for side in (before, after))
    paired, gain = (
        Pairing.of(old_s, new_s).ratio,
        statistics.median(old_s) / statistics.median(new_s),
    )
    ratio = Ratio(value=gain, low=min(paired.low, gain), high=max(paired.high, gain))
    return ratio if is_confirmed(ratio, _LEAST_GAIN) else None
