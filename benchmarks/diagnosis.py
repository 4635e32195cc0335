"""`diagnose` on set-ups whose answer is known, and `--rounds` under drift."""

import json
import math
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any

from benchmarks.harness import COMMAND, RATES, Row, Setup, need, output_of
from tests.support import servers
from tests.support.engines import PLAIN
from tests.support.link import behind_link

_LIMIT_S = 30
_SLEEPER = PLAIN.replace("folder):\n", "folder):\n    __import__('time').sleep(0.5)\n")
_LARGE = ("--workload", "gb", "--ranks", 1)
_GRID = ("--concurrency", "1,2,4,8,16,32,64", "--part-size", "5MiB,8MiB,16MiB,32MiB")


def known_limits(setup: Setup) -> Iterator[Row]:
    """Five set-ups with a known limit, each diagnosed `--rounds` times in 30 s."""
    need("minio")
    (engine := setup.folder / "sleeper.py").write_text(_SLEEPER)
    small = ("--workload", "kb", "--ranks", 1)
    set_ups = {
        "total-bandwidth": ({"rate": 60e6}, _LARGE),
        "per-connection": ({"connection_rate": 10e6}, (*_LARGE, "--concurrency", 2)),
        "latency": ({"delay_s": 0.03}, (*small, "--concurrency", 4)),
        "client-cpu": ({}, (*small, "--client", "boto3")),
        "engine": (None, (*_LARGE, "--size-per-rank", "32MiB", "--engine", engine)),
    }
    longest_s = 0.0
    for limit, (link, options) in set_ups.items():
        found, right_runs = [], 0
        for _ in range(setup.rounds):
            with ExitStack() as stack:
                place = ["--target", setup.folder]
                if link is not None:
                    target = stack.enter_context(servers.s3("/dev/shm"))
                    target = stack.enter_context(behind_link(target, **link)) if link else target
                    place = servers.flags(target)
                result, seconds = _ckptbench("diagnose", *place, *options, "--time-limit", _LIMIT_S)
            limits = [result["diagnosis"][phase]["limit"] for phase in ("save", "load")]
            found, longest_s = found + limits, max(longest_s, seconds)
            print(f"  {limit}: {limits} in {seconds:.1f} s", file=sys.stderr)
            right_runs += limits == [limit, limit]
        right, answers = found.count(limit), len(found) - found.count("unclear")
        yield Row(
            f"`{limit}` found for saves and loads", "all runs", right_runs, setup.rounds, least=0.9
        )
        yield Row(f"`{limit}` found", "all but `unclear`", right, max(answers, 1), least=1)
    yield Row("the longest diagnosis, s", "its time limit", longest_s, _LIMIT_S, most=1.2)


def beside_a_grid(setup: Setup) -> Iterator[Row]:
    """From poor settings, in a quarter of a full grid's time; and from the grid's best."""
    need("minio")
    work = (*_LARGE, "--size-per-rank", "128MiB", "--strategy", "sync")
    schedule = ("--iterations", 1, "--warmup", 0)
    with servers.s3() as near, behind_link(near, rate=150e6, connection_rate=12e6) as target:
        common = (*servers.flags(target), *work)
        grid, grid_s = _ckptbench("run", *common, *schedule, *_GRID)
        limit = ("--time-limit", grid_s / 4 / 1.1)
        poor = ("--concurrency", 1, "--part-size", "32MiB")
        result, seconds = _ckptbench("diagnose", *common, *poor, *limit)
        yield Row("a diagnosis, s", "the grid", seconds, grid_s, most=0.25)
        for phase, figure in zip(("save", "load"), RATES, strict=True):
            best = max(grid["cases"], key=lambda case: case["summary"][f"{phase}_mb_s"])
            tuned = _flags(result["diagnosis"][phase]["settings"])
            [case] = _ckptbench("run", *common, *tuned)[0]["cases"]
            rates = (each["summary"][f"{phase}_mb_s"] for each in (case, best))
            yield Row(f"its settings, {figure}", "the grid's best", *rates, least=0.9)
        again, _ = _ckptbench("diagnose", *common, *_flags(best["config"]), *limit)
        gain = max(again["diagnosis"][phase]["gain"] for phase in ("save", "load"))
        yield Row("its gain from the grid's best", "none", gain, 1, most=1)


def drift(setup: Setup) -> Iterator[Row]:
    """Two equal targets with `--rounds 6`, behind a link that drifts between 40 and 80 MB/s."""
    need("minio")
    work = (*_LARGE, "--size-per-rank", "16MiB", "--strategy", "sync", "--iterations", 2)

    def drifting(_: int) -> float:
        return 40e6 * 2 ** (0.5 + 0.5 * math.sin(time.monotonic() / 7))

    ties, saved = 0, setup.folder / "result.json"
    for _ in range(setup.rounds):
        with servers.s3() as near, behind_link(near, rate=drifting) as target:
            targets = (f"--target={name}={target.place}/{name}" for name in "ab")
            _ckptbench("run", *targets, *servers.reach(target), *work, "--rounds", 6, "-o", saved)
        conclusions = json.loads(output_of(*COMMAND, "compare", saved, "--json"))["conclusions"]
        ties += not any(each["leader"] or each["behind"] for each in conclusions)
    yield Row("equal targets called a tie", "all runs", ties, setup.rounds, least=1)


def _ckptbench(*words: object) -> tuple[dict[str, Any], float]:
    start_s = time.monotonic()
    result = json.loads(output_of(*COMMAND, *words, "--json", "--no-save"))
    return result, time.monotonic() - start_s


def _flags(settings: dict[str, Any]) -> list[object]:
    names = {"client": "--client", "concurrency": "--concurrency", "part_size_bytes": "--part-size"}
    return [word for field, flag in names.items() for word in (flag, settings[field])]
