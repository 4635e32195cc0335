"""What the numbers in a name count: steps, parts of one checkpoint, or something unknown."""

import re
from typing import NamedTuple

# A word, and the number that follows it. A fraction is a metric, such as a loss.
_LABELLED = re.compile(r"([a-z]*)[-_=. ]*(?:(?<==)(?:nan|inf)|\d+\.\d+(?:e-?\d+)?|(\d{1,18}))")
_CLOCKS = (
    re.compile(r"(steps?|iter|iters|iteration|updates?)$|^(it|ba)$"),
    re.compile(r"epoch$|^ep$"),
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
_RANDOM_ID = re.compile(
    r"(?:(?<=\d{8}-\d{6}-)|(?<![a-z\d])(?!ba\d+(?![a-z\d])))[\da-f]{6,}(?![a-z\d])"
)
"""In a hexadecimal id, such as the one after the date of a run, `ba` does not count batches."""


class Numbers(NamedTuple):
    clock: int | None
    """The place in `_CLOCKS` of the name's finest word that counts progress."""
    step: tuple[int, ...]
    """The numbers by which the names of one clock are ordered."""
    unexplained: tuple[int, ...]
    """The whole numbers that count neither progress nor parts, as far as their words tell."""
    metrics: tuple[str, ...]

    @property
    def only_numbers_saves(self) -> bool:
        return self.clock == len(_CLOCKS) - 1


def numbers_in(name: str) -> Numbers:
    name = _STEP_FIRST.sub(r"step\1", _VERSION.sub("", name.lower()))
    name = _RANDOM_ID.sub(lambda found: found[0].replace("ba", "id"), name)
    found = list(_LABELLED.finditer(name))
    whole = [(match[1], int(match[2])) for match in found if match[2]]
    metrics = tuple(match[0] for match in found if not match[2])
    steps, epochs, saves = (
        [number for word, number in whole if words.search(word)] for words in _CLOCKS
    )
    known = (*_CLOCKS, _PARTS)
    unexplained = [
        number for word, number in whole if not any(words.search(word) for words in known)
    ]
    if _ONLY_PARTS.search(name):
        saves, unexplained = [], []
    if steps:  # Some jobs count their steps anew in each epoch.
        return Numbers(0, (*epochs, *steps), tuple(unexplained), metrics)
    for clock, counts in ((1, epochs), (2, saves)):
        if counts:
            return Numbers(clock, tuple(counts), tuple(unexplained), metrics)
    return Numbers(None, (), tuple(unexplained), metrics)


def series_of(name: str) -> str:
    """Blank out a name's numbers, so that the names of one series are equal."""
    return _LABELLED.sub(r"\1#", name.lower())
