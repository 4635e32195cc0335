"""Run contenders in turns, and compare their medians."""

import json
import math
import random
import shutil
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterable
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

Figures = dict[str, float]
Contender = Callable[[], Figures]
Runs = dict[str, list[Figures]]

OURS = "ckptbench"
RATES = ("save MB/s", "load MB/s")
COMMAND = (sys.executable, "-m", "ckptbench")
ONCE = ("--iterations", 1, "--warmup", 0)
ONE_RANK = ("--ranks", 1, "--device", "cpu")
# One save and one load with no warm-up, as each peer gets.
ONE_SAVE = (*ONE_RANK, "--strategy", "sync", *ONCE)
WARMED_UP = (*ONE_RANK, "--strategy", "sync", "--iterations", 1, "--warmup", 1, "--keep-last", 1)
_STUDENT = {3: 4.303, 4: 3.182}
"""Student's t for an interval of 95%, by the number of rounds."""


class Lacking(Exception):
    """A program or a device that a comparison needs."""


@dataclass(frozen=True)
class Row:
    work: str
    beside: str
    ours: float
    theirs: float
    least: float | None = None
    most: float | None = None
    interval: tuple[float, float] | None = None
    """Of the ratio, at 95%."""

    @property
    def ratio(self) -> float:
        return self.ours / self.theirs

    @property
    def met(self) -> bool:
        return (self.least or 0) <= self.ratio <= (self.most or self.ratio)


@dataclass(frozen=True)
class Medians:
    runs: Runs

    def of(self, name: str, figure: str) -> float:
        return statistics.median(run[figure] for run in self.runs[name])

    def row(
        self, work: str, figure: str, peers: Iterable[str], ours: str = OURS, **target: float
    ) -> Row:
        """Ours beside the peer with the highest median."""
        best = max(peers, key=lambda name: self.of(name, figure))
        medians = self.of(ours, figure), self.of(best, figure)
        interval = self._interval(figure, ours, best)
        return Row(f"{work}, {figure}", best, *medians, **target, interval=interval)

    def _interval(self, figure: str, ours: str, peer: str) -> tuple[float, float] | None:
        """Bootstrap the ratio of the medians, drawing whole rounds."""
        rounds = zip(self.runs[ours], self.runs[peer], strict=True)
        pairs, draw, ratios = [(a[figure], b[figure]) for a, b in rounds], random.Random(0), []
        if len(pairs) < 3:
            return None
        if len(pairs) in _STUDENT:  # A bootstrap of so few never leaves their range.
            logs = [math.log(own / theirs) for own, theirs in pairs]
            half = _STUDENT[len(logs)] * statistics.stdev(logs) / math.sqrt(len(logs))
            low, high = (math.exp(statistics.mean(logs) + way * half) for way in (-1, 1))
            return round(low, 3), round(high, 3)
        for _ in range(2000):
            own, theirs = zip(*draw.choices(pairs, k=len(pairs)), strict=True)
            ratios.append(statistics.median(own) / statistics.median(theirs))
        low, *_, high = statistics.quantiles(ratios, n=40)
        return round(low, 3), round(high, 3)


@dataclass(frozen=True)
class Setup:
    folder: Path
    rounds: int
    raw: list[Runs] = field(default_factory=list)

    def in_turns(self, contenders: dict[str, Contender], rounds: int | None = None) -> Medians:
        """Each round starts with another contender, so that no order favours one."""
        names = list(contenders)
        runs: Runs = {name: [] for name in names}
        for number in range(rounds or self.rounds):
            start = number % len(names)
            try:
                turns = {name: _turn(contenders[name]) for name in names[start:] + names[:start]}
            except TimeoutError:
                if not number:
                    raise
                break  # The whole rounds so far still count.
            for name, figures in turns.items():
                runs[name].append({key: float(f"{n:.5g}") for key, n in figures.items()})
                print(f"  round {number + 1}, {name}: {runs[name][-1]}", file=sys.stderr)
        self.raw.append(runs)
        return Medians(runs)

    def finalists(self, peers: dict[str, Contender]) -> dict[str, Contender]:
        """Run each peer once, and keep those with 75% of the best throughput in some direction."""
        heat = self.in_turns(peers, 1)
        best = {figure: max(heat.of(name, figure) for name in peers) for figure in RATES}
        return {
            name: peer
            for name, peer in peers.items()
            if any(heat.of(name, figure) >= 0.75 * best[figure] for figure in RATES)
        }

    def keep(self, rows: list[Row], path: Path) -> None:
        record = {"rows": [asdict(row) for row in rows], "rounds": self.raw}
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(record, indent=1) + "\n")


def _turn(contender: Contender) -> Figures:
    """With libaio, fio now and then waits for ever. Such a turn is taken once more."""
    try:
        return contender()
    except subprocess.TimeoutExpired as error:
        print(f"  {error.cmd[0]} hung, and runs again", file=sys.stderr)
        return contender()


def need(*programs: str) -> None:
    for program in programs:
        if not shutil.which(program):
            raise Lacking(program)


def output_of(*command: object, **options: Any) -> str:
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    if done.returncode:
        raise RuntimeError(done.stderr)
    return str(done.stdout)


def run_case(*options: object, **how: Any) -> dict[str, Any]:
    """The one case of a real `ckptbench run`."""
    [case] = json.loads(output_of(*COMMAND, "run", "--json", "--no-save", *options, **how))["cases"]
    return dict(case)


def rates(*options: object, **how: Any) -> Figures:
    case = run_case(*options, **how)
    cpu_s = sum(rank["cpu_s"] for kind in ("saves", "loads") for rank in case[kind][-1]["ranks"])
    return {
        "save MB/s": case["summary"]["save_mb_s"],
        "load MB/s": case["summary"]["load_mb_s"],
        "CPU s/GiB": cpu_s / (2 * case["payload_bytes"] / 2**30),
    }


def median_rates(*options: object) -> Figures:
    """For a fast server in memory, where a single save is too short to be steady."""
    case = run_case(*WARMED_UP, "--iterations", 3, *options)
    size_mb, summary = case["payload_bytes"] / 1e6, case["summary"]
    return {
        "save MB/s": size_mb / summary["save_s"]["median"],
        "load MB/s": size_mb / summary["load_s"]["median"],
    }


def timed(call: Callable[[], object]) -> float:
    start_s = time.monotonic()
    call()
    return time.monotonic() - start_s


def round_trip(size_bytes: int, up: Callable[[], object], down: Callable[[], object]) -> Figures:
    start_cpu_s = time.process_time()
    figures = {
        name: size_bytes / 1e6 / timed(call) for name, call in zip(RATES, (up, down), strict=True)
    }
    return figures | {"CPU s/GiB": (time.process_time() - start_cpu_s) / (2 * size_bytes / 2**30)}
