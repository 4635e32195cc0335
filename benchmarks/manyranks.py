"""Start-up and sockets from 8 to 128 real ranks, and the coordinator's load for 16,384."""

import math
import subprocess
import time
import tracemalloc
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial

import msgspec
import psutil
from msgspec import structs

from benchmarks.harness import COMMAND, ONCE, Figures, Row, Setup, output_of, run_case
from ckptbench.analysis.resultfile import MAX_RESULT_BYTES, decode_results
from ckptbench.launch.assignment import Sample
from ckptbench.report.formats.jsonfile import to_json
from ckptbench.runner.case_builder import CaseBuilder
from ckptbench.runner.observer import Observer
from ckptbench.runner.ranks import sum_up
from ckptbench.units import MIB

_FEW, _MANY, _PROJECTED = 8, 128, 16_384
_TINY = ("--workload", "gb", "--size-per-rank", "4KiB", "--device", "cpu", "--strategy", "sync")


def _started(setup: Setup, ranks: int) -> Figures:
    """Time a run from its first rank to its `--between`, and count the ranks' sockets there."""
    reached, go_on = setup.folder / "reached", setup.folder / "go on"
    pause = f"touch {reached}; until test -e '{go_on}'; do sleep 0.05; done"
    words = (*COMMAND, "run", *_TINY, *ONCE, "--ranks", ranks, "--between", pause, "--no-save")
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL, "cwd": setup.folder}
    with psutil.Popen(list(map(str, words)), **quiet) as coordinator:
        while not _ranks_of(coordinator):
            time.sleep(0.01)
        start_s = time.monotonic()
        while not reached.exists():
            time.sleep(0.01)
        seconds = time.monotonic() - start_s
        sockets = [len(rank.net_connections("tcp")) for rank in _ranks_of(coordinator)]
        go_on.touch()
    reached.unlink()
    go_on.unlink()
    return {"s": seconds, "sockets": sum(sockets), "sockets of rank 0": max(sockets)}


def _ranks_of(coordinator: psutil.Process) -> list[psutil.Process]:
    with suppress(psutil.Error):
        return [p for p in coordinator.children(recursive=True) if p.name().startswith("ckpt-rank")]
    return []


def start_up(setup: Setup) -> Iterator[Row]:
    """The time until a first save has committed, and the sockets, beside those of 8 ranks."""
    counts = (_FEW, 32, _MANY)
    medians = setup.in_turns({f"{n} ranks": partial(_started, setup, n) for n in counts})
    for count in counts[1:]:
        n_log_n = round(count * math.log(count) / (_FEW * math.log(_FEW)), 1)
        for figure in ("s", "sockets"):
            yield medians.row(f"{count} ranks", figure, ["8 ranks"], f"{count} ranks", most=n_log_n)


def barriers(setup: Setup) -> Iterator[Row]:
    """A barrier's own time for more and more ranks, beside a default save of two."""
    default = run_case("--strategy", "sync", "--device", "cpu", cwd=setup.folder)
    save_ms = 1e3 * default["summary"]["save_s"]["median"]
    for count in (2, 8, 32, _MANY):
        case = run_case(*_TINY, *ONCE, "--ranks", count, cwd=setup.folder)
        barrier_ms = 1e3 * max(rank["barrier_s"] for rank in case["ranks"])
        target = {"most": 0.01} if count == 2 else {}
        yield Row(f"{count} ranks, ms", "a default save", barrier_ms, save_ms, **target)


def coordinators_load(setup: Setup) -> Iterator[Row]:
    """A real rank's samples, for 16,384 ranks and 50 iterations, through the coordinator."""
    words = (*COMMAND, "run", *_TINY, *ONCE, "--json", "--no-save")
    [result] = decode_results(output_of(*words, cwd=setup.folder), "the run")
    [case] = result.cases
    models = {"save": case.saves.pop(), "load": case.loads.pop()}
    infos = [structs.replace(case.ranks[0], rank=n, host=f"h{n // 8}") for n in range(_PROJECTED)]
    case.config = replace(case.config, ranks=_PROJECTED)
    builder = CaseBuilder(case, 1, Observer())
    tracemalloc.start()
    for phase, model in models.items():
        parts = [structs.replace(model.ranks[0], rank=n) for n in range(_PROJECTED)]
        for step in range(1, 51):
            timed = {phase: structs.replace(model, step=step, ranks=parts)}
            sample = Sample(**timed, requests=[], ranks=infos, storage=case.storage)
            builder.add(msgspec.json.decode(msgspec.json.encode(sample), type=Sample))
    sum_up(case)
    size_bytes = len(to_json(result))
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    limit_mib = MAX_RESULT_BYTES / MIB
    yield Row("the result, MiB", "what a reader takes", size_bytes / MIB, limit_mib, most=0.1)
    yield Row("the coordinator's objects, MiB", "1 GiB", peak_bytes / MIB, 1024, most=1)
