"""Score ranks and hosts against the others and their own past, and name those that lag."""

import statistics
from collections.abc import Iterator, Sequence
from typing import NamedTuple, TypeVar

from ckptbench.analysis.schema import Case, Load, RankSample, Save, Score, Straggler

# Ranks that merely queue for one disk finish at up to twice their peers' median.
_SLOW = 2.0
_SLOW_GPU_STEP = 1.25
_FLOOR_S = 0.025
_MOSTLY = 0.7
_LASTING = 3
_MOST_PEERS = 32
S = TypeVar("S", Save, Load)


class _Effort(NamedTuple):
    seconds: float
    size_bytes: float
    requests: float


Round = dict[int, _Effort]
"""One save, load or step, by rank or by host."""


def scores(case: Case) -> list[Score]:
    """Score each rank: its median time over what its peers would take for its bytes."""
    medians = {
        phase: {unit: statistics.median(own) for unit, own in _against_others(rounds).items()}
        for phase, rounds in _phases(case).items()
    }
    return [
        Score(
            rank=info.rank, **{phase: by_rank.get(info.rank) for phase, by_rank in medians.items()}
        )
        for info in case.ranks
    ]


def stragglers(case: Case) -> list[Straggler]:
    members: dict[str, list[int]] = {}
    for info in case.ranks:
        members.setdefault(info.host, []).append(info.rank)
    hosts, found = list(members.items()), []
    for phase, rounds in _phases(case).items():
        slow = _SLOW_GPU_STEP if phase == "step" and case.config.device == "cuda" else _SLOW
        by_host = [_by_host(each, [ranks for _, ranks in hosts]) for each in rounds]
        lagging: list[tuple[str | None, list[int], float, int]] = [
            (*hosts[index], score, since) for index, score, since in _laggards(by_host, slow)
        ]
        named = {rank for _, ranks, *_ in lagging for rank in ranks}
        alone = (each for each in _laggards(rounds, slow) if each[0] not in named)
        lagging += [(None, [rank], score, since) for rank, score, since in alone]
        everyone = {rank for _, ranks, *_ in lagging for rank in ranks}
        found += [
            Straggler(
                phase=phase,
                host=host,
                ranks=ranks,
                score=score,
                since_step=_in_full(case.measured_saves)[since].step
                if since and phase != "load"
                else None,
                cost_s=_cost_s(rounds[since:], set(ranks), everyone),
            )
            for host, ranks, score, since in lagging
        ]
    return found


def _in_full(samples: Sequence[S]) -> list[S]:
    """A long run keeps each rank's part of only some samples."""
    return [each for each in samples if each.ranks]


def _phases(case: Case) -> dict[str, list[Round]]:
    saves, loads = _in_full(case.measured_saves), _in_full(case.verified_loads)
    # Of an engine that does its own I/O, only the tensors that each rank holds are known.
    metered = not case.config.engine_spec.owns_io

    def efforts(parts: Sequence[RankSample], moved: str) -> Round:
        sizes = ((r, getattr(r, moved) if metered else r.payload_bytes) for r in parts)
        return {r.rank: _Effort(r.done_s, n, r.requests if metered else 1) for r, n in sizes if n}

    return {
        "save": [efforts(save.ranks, "stored_bytes") for save in saves],
        "load": [efforts(load.ranks, "read_bytes") for load in loads],
        "step": [{r.rank: _Effort(r.step_s, 1, 1) for r in s.ranks if r.step_s} for s in saves],
    }


def _by_host(efforts: Round, hosts: Sequence[Sequence[int]]) -> Round:
    """Join a host's ranks. Its middle rank sets its time, so one slow rank does not blame it."""
    groups = ([efforts[rank] for rank in ranks if rank in efforts] for ranks in hosts)
    return {
        index: _Effort(
            statistics.median_low(each.seconds for each in group),
            sum(each.size_bytes for each in group),
            sum(each.requests for each in group),
        )
        for index, group in enumerate(groups)
        if group
    }


def _against_others(rounds: Sequence[Round], floor_s: float = 0) -> dict[int, list[float]]:
    ratios: dict[int, list[float]] = {}
    for efforts in rounds:
        peers = list(efforts.items())[:: -(-len(efforts) // _MOST_PEERS) or 1]
        for unit, own in efforts.items():
            if expected := [_expected_s(own, other) for peer, other in peers if peer != unit]:
                ratios.setdefault(unit, []).append(
                    _ratio(own.seconds, statistics.median(expected), floor_s)
                )
    return ratios


def _expected_s(own: _Effort, other: _Effort) -> float:
    """More bytes or requests excuse a longer time. Fewer do not ask for a shorter one."""
    more = own.size_bytes / other.size_bytes, own.requests / max(other.requests, 1)
    return other.seconds * max(1, *more)


def _ratio(seconds: float, expected_s: float, floor_s: float) -> float:
    ratio = seconds / max(expected_s, 1e-9)
    return ratio if seconds - expected_s > floor_s else min(ratio, 1)


def _laggards(rounds: Sequence[Round], slow: float) -> Iterator[tuple[int, float, int]]:
    """Yield each rank or host that lags, with its score and the round from which it does."""
    for unit, ratios in _against_others(rounds, _FLOOR_S).items():
        bar = slow if len(ratios) >= _LASTING else 1.5 * slow
        if len(ratios) > 1 and sum(ratio > bar for ratio in ratios) >= _MOSTLY * len(ratios):
            yield unit, statistics.median(ratios), 0
        elif len(ratios) == len(rounds) and (turn := _turn(rounds, unit, slow)):
            yield unit, *turn


def _turn(rounds: Sequence[Round], unit: int, slow: float) -> tuple[float, int] | None:
    """Find the round from which one rank or host has been slow, while the others have not."""
    if len(rounds) < 2 + _LASTING:
        return None
    peers = [peer for peer in rounds[0] if peer != unit][:_MOST_PEERS]
    usual = [statistics.median(each[p].seconds for p in peers if p in each) for each in rounds]
    early = max(rounds[n][unit].seconds / max(usual[n], 1e-9) for n in range(2))
    ratios = [
        _ratio(r[unit].seconds, early * u, _FLOOR_S) for r, u in zip(rounds, usual, strict=True)
    ]
    since = len(rounds)
    while since > 2 and ratios[since - 1] > slow:
        since -= 1
    lagged = rounds[-1][unit].seconds > slow * max(each[unit].seconds for each in rounds[:2])
    return (
        (statistics.median(ratios[since:]), since)
        if lagged and len(rounds) - since >= _LASTING
        else None
    )


def _cost_s(rounds: Sequence[Round], ranks: set[int], lagging: set[int]) -> float:
    """Measure how much later these ranks are done than the last of those that do not lag."""

    def last_s(efforts: Round, among: set[int]) -> float:
        return max((efforts[rank].seconds for rank in among & set(efforts)), default=0.0)

    return statistics.median(max(last_s(e, ranks) - last_s(e, set(e) - lagging), 0) for e in rounds)
