"""The `torch` and `dcp` engines beside the same calls in a bare script."""

import json
import sys
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from benchmarks.harness import ONE_RANK, OURS, RATES, Figures, Row, Setup, output_of, rates

_MODEL, _SCALE, _SAVES = "llama3-8b", 0.003, 3


def bare_scripts(setup: Setup) -> Iterator[Row]:
    """A model of 1,164 tensors and 340 MB, on a local folder."""
    work = ("--target", setup.folder, "--workload", _MODEL, "--scale", _SCALE, *ONE_RANK)
    schedule = ("--strategy", "sync", "--iterations", _SAVES, "--warmup", 1)
    for engine in ("torch", "dcp"):
        ours = partial(rates, *work, *schedule, "--engine", engine)
        script = partial(bare, engine, setup.folder, _MODEL, _SCALE, _SAVES + 1)
        medians = setup.in_turns({OURS: ours, "a bare script": script})
        for figure in RATES:
            yield medians.row(
                f"`{engine}` engine", figure, ["a bare script"], least=0.95, most=1.05
            )


def bare(engine: str, parent: Path, workload: str, scale: float, saves: int) -> Figures:
    with tempfile.TemporaryDirectory(dir=parent) as folder:
        script = (sys.executable, "-m", "benchmarks.bare", engine, folder, workload, scale, saves)
        return dict(json.loads(output_of(*script)))
