"""Sort a job's processes into ranks and attempts, and put their times on one clock.

No two hosts' clocks are taken to agree. Ranks step together, so the end of a step is one moment.
"""

from bisect import bisect_right
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from ckptbench.jobs.events import CallEvent, Description, Identity, Look, ProcessLog


@dataclass(eq=False)
class Rank:
    log: ProcessLog
    description: Description
    identity: Identity
    helpers: list[ProcessLog] = field(default_factory=list)
    """The processes that it started to write for it."""

    @property
    def number(self) -> int:
        return self.identity.rank

    @property
    def has_stepped(self) -> bool:
        return self.identity.first_step_end is not None


@dataclass(eq=False)
class Act:
    """One call of one rank. Its `start` and `end` are on the clock of its attempt's first rank."""

    call: CallEvent
    rank: Rank
    log: ProcessLog
    shift_s: float
    """What is added to a time of its own process."""

    @property
    def start(self) -> float:
        return self.call.start + self.shift_s

    @property
    def end(self) -> float:
        return self.call.end + self.shift_s

    @property
    def in_helper(self) -> bool:
        return self.log is not self.rank.log

    @property
    def in_background(self) -> bool:
        return self.call.in_background or self.in_helper

    @property
    def looks(self) -> list[Look]:
        return self.log.looks.get(self.call.number, [])


class Attempt:
    """One start of the job. A launcher that restarts it makes several."""

    def __init__(self, ranks: Sequence[Rank]) -> None:
        self.ranks = sorted(ranks, key=lambda rank: rank.number)
        self.lead = self.ranks[0]
        self.step_ends = self.lead.log.step_ends

    @property
    def world_size(self) -> int:
        return self.lead.identity.world_size or len(self.ranks)

    @property
    def has_stepped(self) -> bool:
        return any(rank.has_stepped for rank in self.ranks)

    @property
    def has_ended(self) -> bool:
        return all(rank.log.has_ended for rank in self.ranks)

    @property
    def wall_start(self) -> float:
        return self.lead.identity.born + self.lead.description.wall_offset

    @cached_property
    def acts(self) -> list[Act]:
        acts = [act for rank in self.ranks for act in self._acts_of(rank)]
        return sorted(acts, key=lambda act: act.start)

    def step_at(self, moment: float) -> int:
        return bisect_right(self.step_ends, moment)

    def _acts_of(self, rank: Rank) -> Iterator[Act]:
        anchors = sorted(self._anchors(rank)) or [(0.0, 0.0)]
        for log in (rank.log, *rank.helpers):
            for call in log.calls:
                index = bisect_right(anchors, call.start, key=lambda anchor: anchor[0])
                yield Act(call, rank, log, anchors[max(index - 1, 0)][1])

    def _anchors(self, rank: Rank) -> Iterator[tuple[float, float]]:
        """Yield times of a rank, each with its distance from that moment on the lead's clock."""
        if rank.description.clock == self.lead.description.clock:
            return
        own, leads = rank.identity.first_step_end, self.lead.identity.first_step_end
        if own is None or leads is None:
            for call, leads_call in zip(rank.log.calls, self.lead.log.calls, strict=False):
                yield call.start, leads_call.start - call.start
            return
        yield own, leads - own
        for call in rank.log.calls:
            if call.step_end is not None and 0 < call.step <= len(self.step_ends):
                yield call.step_end, self.step_ends[call.step - 1] - call.step_end


def attempts_of(logs: Sequence[ProcessLog]) -> list[Attempt]:
    """List the attempts, oldest first. The nth process of each rank belongs to the nth attempt."""
    processes = [
        Rank(log, log.description, log.identity) for log in logs if log.description and log.identity
    ]
    processes.sort(key=lambda each: each.identity.born + each.description.wall_offset)
    by_id = {(each.description.clock, each.description.pid): each for each in processes}
    starts: Counter[tuple[int | None, int]] = Counter()
    groups: dict[tuple[int | None, int], list[Rank]] = {}
    for process in processes:
        parent = by_id.get((process.description.clock, process.description.parent))
        if parent and not process.has_stepped and _may_have_helpers(parent):
            parent.helpers.append(process.log)
            continue
        world_size = process.identity.world_size
        starts[world_size, process.number] += 1
        groups.setdefault((world_size, starts[world_size, process.number]), []).append(process)
    return [Attempt(ranks) for ranks in groups.values()]


def _may_have_helpers(rank: Rank) -> bool:
    return rank.has_stepped or any(call.is_pending for call in rank.log.calls)
