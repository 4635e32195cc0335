"""What one comparison can show."""

from dataclasses import dataclass, field
from typing import NamedTuple

from ckptbench.probe.stacks.advice import Problem
from ckptbench.specs.drill import DifferenceKind


class Found(NamedTuple):
    kind: DifferenceKind
    step: int
    what: str
    """A full sentence."""
    problem: Problem | None


@dataclass
class Findings:
    """Those of one rank. Each comparison adds to them, and may build on the ones before."""

    found: list[Found] = field(default_factory=list)
    unchecked: set[DifferenceKind] = field(default_factory=set)

    def add(self, kind: DifferenceKind, step: int, what: str, problem: Problem | None) -> None:
        if not self.has(kind):
            self.found.append(Found(kind, step, what, problem))

    def has(self, *kinds: DifferenceKind) -> bool:
        return any(each.kind in kinds for each in self.found)
