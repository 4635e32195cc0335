"""`--stream` beside a resident state, and the memory of a long run."""

import time
from collections.abc import Callable, Iterator
from functools import partial
from subprocess import DEVNULL

import numpy as np
import psutil

from benchmarks.harness import (
    COMMAND,
    ONE_RANK,
    OURS,
    RATES,
    Figures,
    Row,
    Setup,
    need,
    rates,
    timed,
)
from ckptbench.rank.state.streampattern import StreamPattern
from ckptbench.units import MIB
from tests.support import servers

_WORK = ("--workload", "gb", *ONE_RANK, "--strategy", "sync", "--iterations", 2, "--keep-last", 2)


def streamed(setup: Setup) -> Iterator[Row]:
    """1 GiB on a folder and on MinIO, streamed and resident; and the pattern on one core."""
    need("minio")

    def on_s3(*options: object) -> Figures:
        with servers.s3() as target:
            return rates(*servers.flags(target), *options)

    for place, measure in (("local", partial(rates, "--target", setup.folder)), ("S3", on_s3)):
        medians = setup.in_turns(
            {OURS: partial(measure, *_WORK, "--stream"), "resident": partial(measure, *_WORK)}
        )
        for figure in RATES:
            yield medians.row(f"1 GiB streamed, {place}", figure, ["resident"], least=0.9)
    pattern, part = StreamPattern(1, 1), np.ones(16 * MIB, np.uint8)

    def gb_s(call: Callable[..., object]) -> float:
        return 64 * len(part) / 1e9 / timed(lambda: [call("file", 0, part) for _ in range(64)])

    medians = setup.in_turns(
        {OURS: lambda: {"made": gb_s(pattern.fill), "checked": gb_s(pattern.difference)}}
    )
    for figure, least in (("made", 1), ("checked", None)):
        yield Row(
            f"streamed data {figure} on a core, GB/s", "5 GB/s", medians.of(OURS, figure), 5, least
        )


def long_run(setup: Setup) -> Iterator[Row]:
    """The PSS of all processes under `--duration`, at 10,000 saves beside 1,000. It runs once."""
    result = setup.folder / "result.json"
    work = ("--workload", "gb", "--size-per-rank", "4KiB", "--strategy", "sync", "--step-time", 0)
    options = ("--target", setup.folder, *work, "--duration", "1h", "-o", result)
    running = psutil.Popen([*COMMAND, "run", *map(str, options)], stdout=DEVNULL, stderr=DEVNULL)
    sizes_mib = []
    try:
        for saves in (1000, 10_000):
            while (
                max((int(p.name[5:]) for p in setup.folder.glob("*/*/step-*")), default=0) < saves
            ):
                assert running.poll() is None
                time.sleep(0.5)
            family = (running, *running.children(recursive=True))
            sizes_mib.append(sum(each.memory_full_info().pss for each in family) / MIB)
    finally:
        running.terminate()
        running.wait()
    yield Row("10,000 saves and loads, MiB", "1,000", sizes_mib[1], sizes_mib[0], most=1.15)
