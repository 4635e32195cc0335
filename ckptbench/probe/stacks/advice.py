"""How a piece of advice is declared, together with the jobs for which it holds."""

from __future__ import annotations

import re
from enum import Enum, auto
from typing import Any, Callable, Iterable, Mapping, NamedTuple, Tuple

# These follow from what a job did. The other traits are those that each stack notes.
IN_BUCKET, IN_BACKGROUND, SEVERAL_WRITERS = "in_bucket", "in_background", "several_writers"
HUGE = "huge"
"""A checkpoint might not fit the 10,000 parts of a multipart upload, if those are small."""

TUNING = "tuning"
"""The diagnosis tunes an engine's options one at a time, and tries no changes to a job."""

Settings = Any
"""A `planning.config.Config`, which a job's Python cannot import."""
Code = Tuple[str, ...]
"""Blocks of Python. A call with `...` stands for the job's own, with its other arguments."""


class Setup(NamedTuple):
    """What is known of a job."""

    stack: str
    """The one that the job itself calls."""
    traits: frozenset[str] = frozenset()
    versions: Mapping[str, str] = {}


class Needs(NamedTuple):
    """The jobs for which advice holds. What is not known of a job does not meet a need."""

    has: tuple[str, ...] = ()
    lacks: tuple[str, ...] = ()
    since: Mapping[str, str] = {}
    """For each package, the oldest release that the advice works with."""
    before: Mapping[str, str] = {}

    def are_met_by(self, setup: Setup) -> bool:
        if not setup.traits.issuperset(self.has) or not setup.traits.isdisjoint(self.lacks):
            return False
        if not setup.versions.keys() >= {*self.since, *self.before}:
            return False
        own = {package: _release(version) for package, version in setup.versions.items()}
        is_new_enough = all(own[name] >= _release(least) for name, least in self.since.items())
        return is_new_enough and all(own[name] < _release(n) for name, n in self.before.items())


def _release(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", version)[:3]))


class Problem(Enum):
    """What a recording or a drill can find wrong with a job."""

    UNSYNCED = auto()
    DELETES_EARLY = auto()
    OVERWRITES = auto()
    PICKS_TORN = auto()
    LOSES_TRACK = auto()
    """It deletes the older checkpoint while a resume cannot find the newer yet."""
    PICKS_OLDER = auto()
    SORTS_AS_TEXT = auto()
    FORGETS_OLDER = auto()
    """After a restart, it no longer deletes the checkpoints from before."""
    NO_RESUME = auto()
    NO_OPTIMIZER = auto()
    WRONG_STATE = auto()
    WRITES_TWICE = auto()
    SAME_FILE = auto()
    """Several ranks write one file."""
    LOSES_SCHEDULE = auto()
    LOSES_DATA_PLACE = auto()
    LOSES_RANDOM_STATE = auto()
    SHARES_RANDOM_STATE = auto()
    LOSES_BUFFERS = auto()
    LOSES_MODULES = auto()
    LOSES_SCALE = auto()
    SAVES_LIVE_TENSORS = auto()


UNSAFE_SAVE = (
    Problem.UNSYNCED,
    Problem.DELETES_EARLY,
    Problem.OVERWRITES,
    Problem.PICKS_TORN,
    Problem.LOSES_TRACK,
)


RANDOM_STATE = (Problem.LOSES_RANDOM_STATE, Problem.SHARES_RANDOM_STATE)
DIVERGENCE = (
    *RANDOM_STATE,
    *(Problem.LOSES_SCHEDULE, Problem.LOSES_DATA_PLACE, Problem.LOSES_BUFFERS),
    *(Problem.LOSES_MODULES, Problem.LOSES_SCALE, Problem.SAVES_LIVE_TENSORS),
)
"""With these a job resumes, but not as the same run."""


class Fix(NamedTuple):
    problems: tuple[Problem, ...]
    sentence: str
    """It goes on from "To fix that, "."""
    code: Code = ()
    needs: Needs = Needs()


class Offer(NamedTuple):
    """A change that may make a job faster, and gives up no durability."""

    name: str
    settings: Mapping[str, str | int | bool]
    """Those with which a trial saves as the changed job would."""
    code: Callable[[Settings, Setup], Code]
    """It is given the settings with all the changes that are recommended."""
    is_open: Callable[[Settings], bool]
    """Whether it can be added to the settings so far."""
    price: str = ""
    needs: Needs = Needs()
    improves: tuple[str, ...] = ("stall_s",)
    """The times that it can affect."""


class Advice(NamedTuple):
    fixes: tuple[Fix, ...] = ()
    offers: tuple[Offer, ...] = ()
    """In the order in which they are tried."""
    usual_traits: tuple[str, ...] = ()
    """Those that a recording notes of a job with the stack's defaults."""


def lines_of(code: Iterable[str]) -> list[str]:
    """Join blocks into one script, with each block once and the imports first."""
    imports: set[str] = set()
    bodies = []
    for block in dict.fromkeys(code):
        lines = block.splitlines()
        imports |= {line for line in lines if line.startswith(("import ", "from "))}
        bodies.append("\n".join(line for line in lines if line not in imports).strip())
    head = "\n".join(sorted(imports, key=lambda line: (line.startswith("from "), line)))
    return "\n\n".join(filter(None, (head, *bodies))).splitlines()
