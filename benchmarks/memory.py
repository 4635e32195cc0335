"""The stall beside a plain copy of the state, and a rank's memory beside the state's size."""

import statistics
import subprocess
import time
from collections.abc import Iterator
from contextlib import suppress
from functools import partial

import numpy as np
import psutil

from benchmarks.harness import COMMAND, ONE_RANK, Figures, Row, Setup, run_case, timed
from ckptbench.units import MIB

_STATE_MIB, _SLACK_MIB = 512, 100


def stalls(setup: Setup) -> Iterator[Row]:
    """512 MiB on one rank, with steps of 200 ms."""
    limits = {"async": 1.15, "async-process": 1.15, "async-overlap": 0.1}
    work = (*_work(setup, _STATE_MIB), "--iterations", 3, "--step-time", "200ms", "--strategy")

    def stall(strategy: str) -> Figures:
        return {"stall ms": 1000 * run_case(*work, strategy)["summary"]["stall_s"]["median"]}

    medians = setup.in_turns({name: partial(stall, name) for name in limits} | {"a copy": _copy})
    for name, most in limits.items():
        yield medians.row(f"`{name}`", "stall ms", ["a copy"], name, most=most)


def peaks(setup: Setup) -> Iterator[Row]:
    """The peak PSS of a rank and its writer, above an idle rank's; and over 100 saves."""
    factors = {"sync": 1.05, "async": 2.05, "async-process": 2.05}

    def peak(strategy: str, size_mib: float, saves: int = 2) -> Figures:
        schedule = ("--strategy", strategy, "--iterations", saves, "--keep-last", 1)
        return {
            "MiB": _peak_pss_bytes(*_work(setup, size_mib), *schedule, "--step-time", 1 / saves)
            / MIB
        }

    contenders = {name: partial(peak, name, _STATE_MIB) for name in factors}
    contenders |= {f"{n} saves": partial(peak, "async", 32, n) for n in (5, 100)}
    medians = setup.in_turns({"idle": partial(peak, "sync", 0.01), **contenders}, 1)
    for name, factor in factors.items():
        above = medians.of(name, "MiB") - medians.of("idle", "MiB")
        most = round(factor + _SLACK_MIB / _STATE_MIB, 2)
        yield Row(f"`{name}`, MiB above an idle rank", "its state", above, _STATE_MIB, most=most)
    yield medians.row("100 saves", "MiB", ["5 saves"], "100 saves", most=1.05)


def _work(setup: Setup, size_mib: float) -> tuple[object, ...]:
    return (
        "--target",
        setup.folder,
        "--workload",
        "gb",
        "--size-per-rank",
        f"{size_mib}MiB",
        *ONE_RANK,
    )


def _copy() -> Figures:
    source, into = (np.ones(_STATE_MIB * MIB, np.uint8) for _ in range(2))
    return {
        "stall ms": 1000
        * statistics.median(timed(partial(np.copyto, into, source)) for _ in range(3))
    }


def _peak_pss_bytes(*options: object) -> int:
    command = [*COMMAND, "run", "--no-save", *map(str, options)]
    running, peak = psutil.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL), 0
    while running.poll() is None:
        with suppress(psutil.Error):
            ranks = (p for p in running.children(recursive=True) if p.name().startswith("ckpt-"))
            peak = max(peak, sum(process.memory_full_info().pss for process in ranks))
        time.sleep(0.02)
    assert running.returncode == 0
    return peak
