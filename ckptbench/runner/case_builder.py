"""Enter what one set of ranks reports in their case, and pass it on to the observer."""

from msgspec import structs

from ckptbench.analysis.figures import endpoints, latency
from ckptbench.analysis.figures.traffic import delivered_bytes
from ckptbench.analysis.schema import Case
from ckptbench.checkpoints.steps import damaged, step_folder
from ckptbench.launch.assignment import Assignment, Sample
from ckptbench.launch.wire import Heartbeat
from ckptbench.runner.observer import Observer
from ckptbench.runner.outages import OutageRecorder
from ckptbench.runner.pulse import Pulse
from ckptbench.runner.series import SeriesRecorder

# Only so many first and last saves, and loads, keep each rank's part: fewer for many ranks.
_KEPT_IN_FULL, _PARTS_KEPT = 100, 20_000


class CaseBuilder:
    def __init__(self, case: Case, round_number: int, observer: Observer) -> None:
        self._case, self._round, self._observer = case, round_number, observer
        self._pulse, self._series = Pulse(observer), SeriesRecorder(case)
        self._outages = OutageRecorder(case, observer.notice)

    def hear(self, beat: Heartbeat) -> None:
        self._pulse.hear(beat)
        self._series.hear(beat)
        self._outages.note(beat.failing_s)

    def add(self, sample: Sample) -> None:
        """Add a save or a load."""
        case = self._case
        self._series.note(sample)
        for timed in filter(None, (sample.save, sample.load)):
            timed.round = self._round
        if sample.save:
            case.saves.append(sample.save)
        if sample.files and case.config.engine_spec.is_opaque:
            case.files = sample.files
        if sample.load:
            case.loads.append(sample.load)
        kept = max(_PARTS_KEPT // case.config.ranks, 1)
        kept = min(kept, _KEPT_IN_FULL) if case.config.duration_s else kept
        for samples in (case.saves, case.loads):
            if len(samples) > 2 * kept:
                samples[-kept - 1].ranks = []
        if not (sample.save and sample.save.warmup):
            case.requests = latency.merge([*case.requests, *sample.requests])
            case.endpoints = endpoints.merge([*case.endpoints, *sample.endpoints])
        # Only the coordinator's probe has seen a file's layout, if the folder has none of its own.
        striping = sample.storage.striping or case.storage.striping
        case.ranks, case.storage = sample.ranks, structs.replace(sample.storage, striping=striping)
        self._observer.sampled(case, sample.save or sample.load)

    def add_verified(self, sample: Sample, assignment: Assignment) -> None:
        """Add a save or a load of our own data. Raises if the load was wrong."""
        case = self._case
        if load := sample.load:
            load.delivered_bytes = delivered_bytes(
                load.ranks, assignment.config, sample.storage, assignment.hosts
            )
        self.add(sample)
        if sample.load and sample.problems:
            location = (
                assignment.source.shown if assignment.source and not case.saves else case.location
            )
            raise damaged(f"{location}/{step_folder(sample.load.step)}", sample.problems)
