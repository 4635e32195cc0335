"""Run contenders in turns, and compare their medians."""

import json
import statistics
import subprocess
import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

Figures = dict[str, float]
Contender = Callable[[], Figures]
OURS = "ckptbench"


@dataclass(frozen=True)
class Setup:
    folder: Path
    rounds: int


@dataclass(frozen=True)
class Row:
    work: str
    beside: str
    ours: float
    theirs: float
    least: float | None = None
    most: float | None = None

    @property
    def ratio(self) -> float:
        return self.ours / self.theirs

    @property
    def met(self) -> bool:
        return (self.least or 0) <= self.ratio <= (self.most or self.ratio)


class Medians:
    """Of interleaved rounds. Each round starts with another contender, so no order favours one."""

    def __init__(self, contenders: dict[str, Contender], rounds: int) -> None:
        names = list(contenders)
        self._runs: dict[str, list[Figures]] = {name: [] for name in names}
        for number in range(rounds):
            start = number % len(names)
            for name in names[start:] + names[:start]:
                figures = contenders[name]()
                self._runs[name].append(figures)
                shown = ", ".join(f"{key} {value:.4g}" for key, value in figures.items())
                print(f"  round {number + 1}, {name}: {shown}", file=sys.stderr)

    def of(self, name: str, figure: str) -> float:
        return statistics.median(run[figure] for run in self._runs[name])

    def row(self, work: str, figure: str, peers: Iterable[str], **target: float) -> Row:
        """Ours beside the peer with the highest median."""
        best = max(peers, key=lambda name: self.of(name, figure))
        return Row(
            f"{work}, {figure}", best, self.of(OURS, figure), self.of(best, figure), **target
        )


def run_command(*arguments: object) -> str:
    command = [sys.executable, "-m", "ckptbench", *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(done.stderr)
    return done.stdout


def run_case(*options: object) -> dict[str, Any]:
    """The one case of a real `ckptbench run`."""
    [case] = json.loads(run_command("run", "--json", "--no-save", *options))["cases"]
    return dict(case)


def rates(case: dict[str, Any]) -> Figures:
    return {"save MB/s": case["summary"]["save_mb_s"], "load MB/s": case["summary"]["load_mb_s"]}


# One rank, one save and one load with no warm-up, as each peer gets.
ONE_SAVE = ("--ranks", 1, "--strategy", "sync", "--iterations", 1, "--warmup", 0, "--device", "cpu")
