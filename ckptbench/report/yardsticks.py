"""Sentences that set a result beside the ceiling, and beside one stream."""

from collections.abc import Iterator, Sequence

from ckptbench.analysis.comparison.ceiling import CeilingShare
from ckptbench.analysis.comparison.conclusions import Conclusion
from ckptbench.report.figures import times
from ckptbench.specs.engines import engine_title
from ckptbench.units import counted, listed

_AS_FRAMEWORKS = "as Trainer, Lightning and DCP {} by default"
_VERBS = {"save_s": "write", "load_s": "read"}
_ALL_OF_IT = 0.95


def of_the_ceiling(shares: Sequence[CeilingShare]) -> Iterator[str]:
    """Yield a sentence for each framework, with its share on each store."""
    for engine in dict.fromkeys(share.engine for share in shares):
        own = [share for share in shares if share.engine == engine]
        is_one_store = len({share.store for share in shares}) == 1
        parts = [_share(each, "this storage" if is_one_store else each.store) for each in own]
        yield f"{engine_title(engine)} gets {listed(parts, separator='; ')}."


def _share(share: CeilingShare, store: str) -> str:
    if share.save is None:
        return f"{_percent(share.load or 0)} of the best load throughput of {store}"
    text = f"{_percent(share.save)} of the best save throughput of {store}"
    return text if share.load is None else f"{text}, and {_percent(share.load)} for loads"


def _percent(share: float) -> str:
    if share > _ALL_OF_IT:
        return "all"
    return f"{share:.0%}" if share >= 0.01 else "under 1%"


def reversal(conclusions: Sequence[Conclusion]) -> str | None:
    """Name both winners, where one stream ranks the stores otherwise than the ceiling does."""
    for each in _of_the_ceilings_stores(conclusions):
        if each.one_stream_leader is None or each.one_stream_leader == each.leader:
            continue
        flight = f"with {counted(each.in_flight or 0, 'request')} in flight"
        phase = "" if each.metric == "save_s" else " in loads"
        many = f"they are level{phase} {flight}"
        if each.ratio:
            many = f"{each.leader} is {times(each.ratio)} faster{phase} {flight}"
        elif each.is_client_bound:
            many = f"the client is the limit{phase} {flight}"
        elif each.parts or each.behind:
            many = f"none leads{phase} {flight}"
        one = f"{each.one_stream_leader} is {times(each.one_stream_ratio or 1)} faster"
        return f"Store: {many}; {one} for one stream, {_AS_FRAMEWORKS.format(_VERBS[each.metric])}."
    return None


def what_it_holds_for(conclusions: Sequence[Conclusion]) -> str | None:
    """Say what a lead among stores holds for, where one stream does not reverse it."""
    leads = [each for each in conclusions if each.setting == "target" and each.ratio]
    if not leads:
        return None
    if leads[0].in_flight is None:
        return f"That holds for {listed([engine_title(name) for name in leads[0].engines])}."
    flight = f"with {counted(leads[0].in_flight, 'request')} in flight"
    measured = [each for each in leads if each.one_stream_ratio]
    if not measured:
        return f"That holds {flight}. One stream, {_AS_FRAMEWORKS.format('write')}, may differ."
    if all(each.one_stream_leader == each.leader for each in measured):
        return f"That holds {flight}, and for one stream too."
    return (
        f"That holds {flight}. For one stream, {_AS_FRAMEWORKS.format('write')}, it is not clear."
    )


def _of_the_ceilings_stores(conclusions: Sequence[Conclusion]) -> list[Conclusion]:
    return [each for each in conclusions if each.in_flight and each.metric in _VERBS]
