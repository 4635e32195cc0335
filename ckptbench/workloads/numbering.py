"""What the numbers in a name count: steps, parts of one checkpoint, or something unknown."""

import re
from typing import NamedTuple

# A word, and the number that follows it. A fraction is a metric, such as a loss.
_LABELLED = re.compile(r"([a-z]*)[-_=. ]*(?:(?<==)(?:nan|inf)|\d+\.\d+(?:e-?\d+)?|(\d{1,18}))")
_CLOCKS = (
    re.compile(r"(steps?|iter|iters|iteration|updates?|batch)$|^(it|ba)$"),
    re.compile(r"epochs?$|^ep$"),
    re.compile(r"(checkpoint|ckpt|chkpt|chk|snapshot|save|version)s?$"),
)
"""Words that count a job's progress, finest first. The last only number its saves."""
_PARTS = re.compile(
    r"(rank|shard|layer|block|part|chunk|expert|stage|node|host|worker|process|gpu|size|"
    r"consolidated)s?$|^(of|tp|pp|mp|dp|fp|bf|int|q)$"
)
_ONLY_PARTS = re.compile(r"\d-of-\d|\.distcp$|[mt]p_rank_")
_STEP_FIRST = re.compile(r"(\d{1,18})[-_]?(?:step|iter)s?(?![a-z]|[-_=]?\d)")
_VERSION = re.compile(r"-v\d+(?=\.|$)")


class Numbers(NamedTuple):
    clock: int | None
    """Its finest word's place among the words that count progress."""
    step: tuple[int, ...]
    """Orders the names of one clock. Without a clock, the numbers that no word explains."""
    has_metric: bool

    @property
    def only_numbers_saves(self) -> bool:
        return self.clock == len(_CLOCKS) - 1


def numbers_in(name: str) -> Numbers:
    name = _STEP_FIRST.sub(r"step\1", _VERSION.sub("", name.lower()))
    found = _LABELLED.findall(name)
    whole = [(word, int(digits)) for word, digits in found if digits]
    has_metric, only_parts = len(whole) < len(found), _ONLY_PARTS.search(name)
    counts = [[number for word, number in whole if words.search(word)] for words in _CLOCKS]
    for clock, own in enumerate(counts):
        # Some jobs count their steps anew in each epoch.
        numbers = Numbers(clock, (*counts[1], *own) if clock == 0 else tuple(own), has_metric)
        if own and not (only_parts and numbers.only_numbers_saves):
            return numbers
    unexplained = (number for word, number in whole if not _PARTS.search(word))
    return Numbers(None, () if only_parts else tuple(unexplained), has_metric)


def series_of(name: str) -> str:
    """Blank out a name's numbers, so that the names of one series are equal."""
    return _LABELLED.sub(r"\1#", name.lower())
