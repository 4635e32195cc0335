"""Put a recording's one case together, from the events of all the job's processes."""

import os
import statistics
from collections import Counter
from collections.abc import Iterator, Sequence
from datetime import datetime
from itertools import pairwise

from ckptbench.analysis.figures.summary import median_or_none, summarize
from ckptbench.analysis.schema import Case, RankInfo, RecordedJob, Save, StorageInfo
from ckptbench.analysis.warnings import PARTLY_RECORDED, add_warning, warning_kind
from ckptbench.commands.record.contents import contents_of
from ckptbench.commands.record.deletions import EarlyRemoval, early_removals
from ckptbench.commands.record.figures import Origin, measured_resume, measured_save
from ckptbench.commands.record.findings import Evidence, findings
from ckptbench.commands.record.restarts import start_of
from ckptbench.jobs.attempts import Attempt
from ckptbench.jobs.resumes import resume_calls, unseen_resume
from ckptbench.jobs.saves import SaveCalls
from ckptbench.jobs.selection import Selection, select
from ckptbench.jobs.steptimes import StepTimes, timeline
from ckptbench.jobs.written import Written, mount_of
from ckptbench.planning.config import Config
from ckptbench.probe.places import is_url
from ckptbench.probe.stacks import STACKS
from ckptbench.redaction import redact_url
from ckptbench.report.document import printable
from ckptbench.specs.filesystems import durability_of
from ckptbench.specs.stores import AZURE, GCS, S3
from ckptbench.specs.strategies import ASYNC, ASYNC_PROCESS, SYNC
from ckptbench.units import listed

UNKNOWN_STACK = "unknown"
_MOST_POINTS = 2000
_KEPT_IN_FULL = 100
"""Only so many first and last saves keep each rank's part."""
_LEAST_DOUBT_S = 0.05
_BACKENDS = {scheme: kind.name for kind in (S3, GCS, AZURE) for scheme in kind.schemes}


def recorded_case(attempts: Sequence[Attempt], started_at: datetime, faults: set[str]) -> Case:
    selection = select(attempts)
    written = selection.checkpoints
    job = RecordedJob(
        stacks=_stacks(written),
        traits=_traits(written),
        steps=sum(len(attempt.step_ends) for attempt in attempts),
        attempts=sum(attempt.has_stepped for attempt in attempts),
        unfinished_saves=selection.unfinished,
        other_saves=selection.others,
    )
    main = max(attempts, key=_weight, default=None)
    location = redact_url(_location(written))
    case = Case(
        id="job",
        config=_config(job, written, main, location),
        options={},
        started_at=started_at,
        location=printable(location),
        payload_bytes=0,
        parameters=(main.lead.identity.parameters or None) if main else None,
        storage=_storage(written),
        ranks=_rank_infos(main) if main else [],
        job=job,
    )
    removals = _add_samples(case, job, attempts, selection)
    if written:
        usual = sorted(written, key=lambda each: each.stored_bytes)[len(written) // 2]
        case.payload_bytes = usual.stored_bytes - usual.copied_bytes
        case.files, job.contents = len(usual.distinct_files), contents_of(usual)
    missing = _missing_ranks(main) if main else []
    case.warnings += findings(Evidence(case, attempts, written, removals, not missing))
    case.warnings += warning_kind("not-durable").found_in(case)
    for fault in [*sorted(faults), *_unseen_ranks(missing)]:
        add_warning(case, PARTLY_RECORDED, printable(fault))
    for save in (*case.saves[_KEPT_IN_FULL:-_KEPT_IN_FULL], *case.exports[_KEPT_IN_FULL:]):
        save.ranks = []
    case.summary = summarize(case)
    return case


def _add_samples(
    case: Case, job: RecordedJob, attempts: Sequence[Attempt], selection: Selection
) -> list[EarlyRemoval]:
    """Add each attempt's saves, resume and steps. Returns what was deleted too early."""
    written, checkpoints = selection.checkpoints, set(selection.checkpoints)
    removals: list[EarlyRemoval] = []
    usual_gaps_s: list[float] = []
    places = [act.call.place or "" for each in written for act in each.calls.saves]
    places += (place for each in written[:1] for place in each.places)
    assert case.started_at
    for attempt in attempts:
        since_start_s = max(attempt.wall_start - case.started_at.timestamp(), 0.0)
        origin = Origin(attempt.lead.identity.born - since_start_s, case.started_at)
        own = [each for each in (*written, *selection.exports) if each.calls.attempt is attempt]
        own.sort(key=lambda each: each.calls.start)
        times = StepTimes(attempt, [each.calls for each in own])
        for each, cost in zip(own, times.costs(), strict=True):
            saves = case.saves if each in checkpoints else case.exports
            saves.append(measured_save(each, times, cost, origin))
            if not attempt.has_stepped:
                saves[-1].step = saves[-1].step or len(saves)
        if calls := resume_calls(attempt, places):
            case.loads.append(measured_resume(calls, origin))
        own_checkpoints = [each for each in own if each in checkpoints]
        unseen = unseen_resume(attempt) if not calls and _has_unknown_route(written) else []
        job.starts += filter(None, [start_of(attempt, own_checkpoints, calls or unseen)])
        usual_gaps_s += times.usual_gaps_s
        doubt_s = _LEAST_DOUBT_S + (median_or_none(times.usual_gaps_s) or 0)
        removals += early_removals(attempt, own_checkpoints, doubt_s)
        job.timeline += timeline(attempt, origin.moment, max(_MOST_POINTS // len(attempts), 1))
    job.step_s = median_or_none(max(gap_s, 0.0) for gap_s in usual_gaps_s)
    if len(usual_gaps_s) > 1:
        low, _, high = statistics.quantiles(usual_gaps_s, method="inclusive")
        job.step_noise_s = max(high - low, 0.0)
    _set_pace(job, [each.calls for each in written], case.saves)
    return removals


def _has_unknown_route(written: Sequence[Written]) -> bool:
    return any(each.calls.has_unknown_route for each in written[:1])


def _set_pace(job: RecordedJob, checkpoints: Sequence[SaveCalls], saves: Sequence[Save]) -> None:
    times_s, steps = [], []
    for (earlier, later), save in zip(pairwise(checkpoints), saves, strict=False):
        if earlier.attempt is later.attempt:
            times_s.append(later.stall_start - earlier.stall_start - (save.lost_s or save.stall_s))
            steps.append(later.step - earlier.step)
    if times_s:
        usual_steps = statistics.mode(steps)
        job.between_steps = usual_steps or None
        usual_s = [each for each, n in zip(times_s, steps, strict=True) if n == usual_steps]
        job.between_s = max(statistics.fmean(usual_s), 0.0)
    elif job.step_s and saves:
        job.between_s = max(
            job.step_s * job.steps / len(saves), _training_before_s(checkpoints[0], saves[0])
        )


def _training_before_s(checkpoint: SaveCalls, save: Save) -> float:
    """The clock also covers steps that were not seen."""
    ends = checkpoint.attempt.step_ends
    if not (ends and save.recorded and checkpoint.step == len(ends)):
        return 0.0
    return checkpoint.start - ends[0] - save.recorded.evaluation_s


def _weight(attempt: Attempt) -> tuple[bool, int, int]:
    """The attempt that stands for the job is one that trained, and of those the largest."""
    return attempt.has_stepped, attempt.world_size, len(attempt.ranks)


def _stacks(written: Sequence[Written]) -> list[str]:
    saves = [act.call for each in written for act in each.calls.saves]
    if not saves:
        return []
    order, sizes = list(STACKS), Counter[str]()
    for call in saves:
        sizes[call.stack] += sum(call.files.values())
    frameworks = [name for name in order if name in sizes and not STACKS[name].is_plain]
    outer = frameworks[0] if frameworks else max(sizes, key=sizes.__getitem__)
    inner = {name for call in saves for name in call.stacks} - {outer}
    return [outer, *sorted(inner, key=order.index)]


def _traits(written: Sequence[Written]) -> dict[str, str]:
    traits: dict[str, str] = {}
    for each in written:
        for act in each.calls.acts:
            traits |= {name: printable(value) for name, value in act.call.traits.items()}
    return traits


def _location(written: Sequence[Written]) -> str:
    """Give the folder that holds the checkpoints."""
    if not written:
        return ""
    places = [place for each in written[-2:] for place in each.places]
    if not places:
        return ""
    alike = [os.path.dirname(place) for place in places if is_url(place) == is_url(places[-1])]
    shared = alike[-1]
    while "/" in shared and not all(f"{each}/".startswith(f"{shared}/") for each in alike):
        shared = shared.rpartition("/")[0]
    return shared or "/"


def _config(
    job: RecordedJob, written: Sequence[Written], main: Attempt | None, location: str
) -> Config:
    scheme = location.partition("://")[0] if is_url(location) else None
    backend = _BACKENDS.get(scheme, "fsspec") if scheme else "local"
    strategies = Counter(_strategy(each) for each in written)
    return Config(
        engine=job.stacks[0] if job.stacks else UNKNOWN_STACK,
        strategy=strategies.most_common(1)[0][0] if strategies else SYNC.name,
        backend=backend,
        target=backend,
        workload="job",
        ranks=main.world_size if main else 1,
        device=main.lead.identity.device if main else "cpu",
    )


def _strategy(written: Written) -> str:
    checkpoint = written.calls
    if any(act.in_helper for act in checkpoint.background):
        return ASYNC_PROCESS.name
    return ASYNC.name if checkpoint.is_in_background else SYNC.name


def _storage(written: Sequence[Written]) -> StorageInfo:
    writers = [act for each in written for act in each.writers]
    mount = next(filter(None, map(mount_of, reversed(writers))), None)
    if not mount:
        is_remote = any(is_url(path) for act in writers for path in act.call.files)
        return StorageInfo(durability="acknowledged" if is_remote else "unknown")
    return StorageInfo(
        filesystem=mount.filesystem,
        mount_point=printable(mount.point),
        io_mode="buffered",
        durability=durability_of(mount.filesystem, mount.options),
        cache="uncontrolled",
    )


def _rank_infos(attempt: Attempt) -> list[RankInfo]:
    infos = []
    for rank in attempt.ranks:
        calls = [call for call in rank.log.calls if call.saves]
        infos.append(
            RankInfo(
                rank=rank.number,
                host=rank.description.host,
                pid=rank.description.pid,
                cpus=rank.description.cpus,
                device=rank.identity.device,
                idle_host_bytes=min((call.resident_bytes or 0 for call in calls), default=0),
                peak_host_bytes=max((call.peak_bytes or 0 for call in calls), default=0),
                peak_device_bytes=0,
            )
        )
    return infos


def _missing_ranks(attempt: Attempt) -> list[int]:
    seen = {rank.number for rank in attempt.ranks}
    return [number for number in range(attempt.world_size) if number not in seen]


def _unseen_ranks(missing: Sequence[int]) -> Iterator[str]:
    if missing:
        noun = "rank" if len(missing) == 1 else "ranks"
        yield (
            f"nothing came from {noun} {listed(missing)}, so the sizes may be too small. Give "
            "every host the same --spool on a shared file system, or give the results of all hosts "
            "to `ckptbench report`"
        )
