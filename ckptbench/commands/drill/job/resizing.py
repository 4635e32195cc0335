"""Judge a restart on another number of ranks, by whole tensors and not by any rank's shards."""

from collections.abc import Mapping, Sequence

from msgspec import structs

from ckptbench.commands.drill.job.messages import State


def whole_states(
    states: Mapping[tuple[int, int], Sequence[State]],
) -> dict[int, list[State]] | None:
    """Join the ranks' states, for each optimizer. Gives `None` if the weights cannot be joined."""
    by_slot: dict[int, list[Sequence[State]]] = {}
    for (_, slot), own in sorted(states.items()):
        by_slot.setdefault(slot, []).append(own)
    joined = {
        slot: [_joined(ranks) for ranks in zip(*each, strict=False)]
        for slot, each in by_slot.items()
    }
    return joined if all(each and each[0].weights for each in joined.values()) else None


def without_moments(states: Sequence[State]) -> list[State]:
    """Keep only whether the optimizer has any state, where that cannot be joined in both runs."""
    return [structs.replace(each, optimizer=str(each.has_moments)) for each in states]


def _joined(ranks: Sequence[State]) -> State:
    return structs.replace(
        ranks[0],
        weights=_total([each.totals.get("weights") for each in ranks]),
        optimizer=_total([each.totals.get("optimizer") for each in ranks]),
        has_moments=any(each.has_moments for each in ranks),
    )


def _total(ranks: Sequence[tuple[int, int, int, int] | None]) -> str:
    """Add up the shards, and once what all ranks hold. Ranks that differ in that have no sum."""
    known = [each for each in ranks if each]
    if len(known) < len(ranks) or len({each[2:] for each in known}) > 1:
        return ""
    sums = ((sum(each[at] for each in known) + known[0][2 + at]) % 2**32 for at in (0, 1))
    return "-".join(map(str, sums))
