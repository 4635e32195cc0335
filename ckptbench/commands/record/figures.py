"""Turn the calls of a save or a resume into its figures."""

from collections import Counter
from collections.abc import Iterable, Sequence
from datetime import datetime, timedelta
from typing import NamedTuple

from ckptbench.analysis.schema import Load, RankLoad, RankSave, RecordedSave, Save
from ckptbench.jobs.attempts import Act
from ckptbench.jobs.resumes import load_s
from ckptbench.jobs.saves import SaveCalls
from ckptbench.jobs.steptimes import Cost, StepTimes
from ckptbench.jobs.written import Written
from ckptbench.probe.call import COPYING, OTHER, SERIALISING, WAITING, WRITING
from ckptbench.report.document import printable

BACKGROUND, PREVIOUS = "background", "previous"
"""The phases of waiting for the save's own background part, and for the save before."""
_MOST_NAMED = 3
_MAY_WAIT_FOR_THE_DEVICE = (COPYING, SERIALISING, WRITING, WAITING, OTHER)


class Origin(NamedTuple):
    """The start of the recording, on one attempt's clock and on the wall."""

    moment: float
    started_at: datetime

    def wall(self, moment: float) -> datetime:
        return self.started_at + timedelta(seconds=moment - self.moment)


def measured_save(written: Written, times: StepTimes, cost: Cost, origin: Origin) -> Save:
    checkpoint = written.calls
    if checkpoint.is_inferred:
        ranks = _inferred_ranks(written, times.inferred_stall_s(checkpoint), origin)
    else:
        ranks = _ranks(written, times, origin)
    slowest = max(ranks, key=lambda rank: rank.stall_s)
    device_wait_s = min(cost.device_wait_s, slowest.stall_s)
    for rank in ranks:
        _start_later(rank, device_wait_s)
    start, durable_at = checkpoint.start + device_wait_s, written.durable_at
    rises = [rank.host_rise_bytes for rank in ranks if rank.host_rise_bytes is not None]
    recorded = RecordedSave(
        start_s=start - origin.moment,
        written_s=None if checkpoint.awaited else max(checkpoint.written_end - start, 0.0),
        files=len(written.distinct_files),
        is_inferred=checkpoint.is_inferred,
        phases=_without(device_wait_s, _stall_phases(checkpoint, slowest.rank, times)),
        background_phases=_background_phases(checkpoint),
        evaluation_s=times.evaluation_beside_s(checkpoint),
        device_wait_s=device_wait_s,
        is_past_last_step=checkpoint.is_past_last_step,
        host_rise_bytes=max(rises, default=None),
        duplicate_bytes=written.copied_bytes + written.rewritten_bytes,
        unsynced_files=list(map(printable, written.unsynced_files[:_MOST_NAMED])),
    )
    lost_s = None
    if cost.excess:
        beyond_s = max(cost.excess.total_s, 0.0)
        lost_s = slowest.stall_s + beyond_s
        outside_s = min(cost.excess.own_step_s, beyond_s)
        if checkpoint.is_in_background:  # After it has begun, its own work slows the step.
            before_s = min(act.start for act in checkpoint.stalls or checkpoint.acts)
            outside_s = min(outside_s, before_s - checkpoint.stall_start - recorded.evaluation_s)
        recorded.outside_s = max(outside_s, 0.0)
        recorded.slowdown_s = beyond_s - recorded.outside_s
    own_steps = [act.call.job_step for act in checkpoint.acts if act.call.job_step is not None]
    return Save(
        step=max(own_steps, default=checkpoint.step),
        started_at=origin.wall(start),
        stall_s=slowest.stall_s,
        lost_s=lost_s,
        save_s=None if durable_at is None else max(durable_at - start, 0.0),
        stored_bytes=written.stored_bytes,
        unsynced_bytes=written.unsynced_bytes,
        recorded=recorded,
        ranks=ranks,
    )


def _by_rank(acts: Iterable[Act]) -> dict[int, list[Act]]:
    groups: dict[int, list[Act]] = {}
    for act in acts:
        groups.setdefault(act.rank.number, []).append(act)
    return groups


def _ranks(written: Written, times: StepTimes, origin: Origin) -> list[RankSave]:
    checkpoint = written.calls
    stalls, earlier = _by_rank(checkpoint.stalls), _by_rank(checkpoint.waits_for_previous)
    files = Counter(file.act.rank.number for file in written.files_of_known_writers)
    ranks = []
    for number, acts in sorted(_by_rank(checkpoint.acts).items()):
        waited = stalls.get(number, [])
        ranks.append(
            RankSave(
                rank=number,
                start_s=acts[0].start - origin.moment,
                done_s=max(act.end for act in acts) - acts[0].start,
                stall_s=sum(map(times.stall_s, waited)),
                backpressure_s=sum(map(times.stall_s, earlier.get(number, []))),
                snapshot_s=sum(act.call.phases.get(COPYING, 0.0) for act in waited),
                payload_bytes=written.bytes_by_rank[number],
                stored_bytes=written.bytes_by_rank[number],
                files=files[number],
                host_rise_bytes=_memory_rise([act for act in acts if not act.in_helper]),
                cpu_s=sum(act.call.cpu_s for act in acts),
                requests=0,
                retries=0,
            )
        )
    return ranks


def _start_later(rank: RankSave, device_wait_s: float) -> None:
    """A save begins when the device has finished the steps before it."""
    wait_s = min(device_wait_s, rank.stall_s)
    rank.start_s += wait_s
    rank.stall_s -= wait_s
    rank.done_s = max(rank.done_s - wait_s, 0.0)
    rank.snapshot_s = max(rank.snapshot_s - wait_s, 0.0)


def _without(device_wait_s: float, phases: dict[str, float]) -> dict[str, float]:
    """Take the wait from the phases that touch the tensors first."""
    left = dict(phases)
    for name in filter(left.__contains__, _MAY_WAIT_FOR_THE_DEVICE):
        part_s = min(left[name], device_wait_s)
        left[name] -= part_s
        device_wait_s -= part_s
    return left


def _inferred_ranks(written: Written, stall_s: float, origin: Origin) -> list[RankSave]:
    checkpoint = written.calls
    return [
        RankSave(
            rank=number,
            start_s=checkpoint.start - origin.moment,
            done_s=stall_s,
            stall_s=stall_s,
            backpressure_s=0.0,
            snapshot_s=0.0,
            payload_bytes=size_bytes,
            stored_bytes=size_bytes,
            cpu_s=0.0,
            requests=0,
            retries=0,
        )
        for number, size_bytes in sorted(written.bytes_by_rank.items())
    ]


def _memory_rise(acts: Sequence[Act]) -> int | None:
    sampled = [act.call for act in acts if act.call.resident_bytes and act.call.peak_bytes]
    if not sampled:
        return None
    return max(max(call.peak_bytes or 0 for call in sampled) - (sampled[0].resident_bytes or 0), 0)


def _stall_phases(checkpoint: SaveCalls, rank: int, times: StepTimes) -> dict[str, float]:
    own = [act for act in checkpoint.foreground if act.rank.number == rank]
    phases = _summed_phases(own)
    if evaluation_s := sum(times.evaluation_s(act.start, act.end) for act in own):
        phases[WAITING] = max(phases.get(WAITING, 0.0) - evaluation_s, 0.0)
    for name, waits in ((BACKGROUND, checkpoint.waits), (PREVIOUS, checkpoint.waits_for_previous)):
        if waited_s := sum(times.stall_s(act) for act in waits if act.rank.number == rank):
            phases[name] = waited_s
    return phases


def _background_phases(checkpoint: SaveCalls) -> dict[str, float]:
    of_ranks = map(_summed_phases, _by_rank(checkpoint.background).values())
    return max(of_ranks, key=lambda phases: sum(phases.values()), default={})


def _summed_phases(acts: Iterable[Act]) -> dict[str, float]:
    phases: dict[str, float] = {}
    for act in acts:
        for name, seconds in act.call.phases.items():
            phases[name] = phases.get(name, 0.0) + max(seconds, 0.0)
    return phases


def measured_resume(calls: Sequence[Sequence[Act]], origin: Origin) -> Load:
    ranks = [_rank_load(acts, origin) for acts in calls]
    return Load(
        step=0,
        started_at=origin.wall(min(acts[0].start for acts in calls)),
        load_s=max(rank.done_s for rank in ranks),
        verified=False,
        read_bytes=sum(rank.read_bytes for rank in ranks),
        ranks=ranks,
    )


def _rank_load(acts: Sequence[Act], origin: Origin) -> RankLoad:
    # A file that is mapped passes through no `read`, and neither does a download.
    read_bytes = sum(max(act.call.read_bytes, sum(act.call.files.values())) for act in acts)
    fetched_bytes = sum(act.call.fetched_bytes for act in acts)
    return RankLoad(
        rank=acts[0].rank.number,
        start_s=acts[0].start - origin.moment,
        done_s=load_s(acts),
        payload_bytes=read_bytes,
        read_bytes=read_bytes,
        device_read_bytes=fetched_bytes,
        cached_bytes=0,
        cpu_s=sum(act.call.cpu_s for act in acts),
        requests=0,
        retries=0,
    )
