"""The `torch` and `dcp` engines beside the same calls in a bare script."""

import json
import os
import sys
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from benchmarks.harness import ONE_RANK, OURS, RATES, Figures, Row, Setup, need, output_of, rates
from benchmarks.warmmemory import with_warm_cache
from ckptbench.units import GIB
from tests.support import servers

_MODEL, _SCALE, _SAVES = "llama3-8b", 0.003, 3
_WORK = ("--workload", _MODEL, "--scale", _SCALE, *ONE_RANK, "--strategy", "sync")
_WORK += ("--iterations", _SAVES, "--warmup", 1)
_BARE = (sys.executable, "-m", "benchmarks.bare")


def bare_scripts(setup: Setup) -> Iterator[Row]:
    """A model of 1,164 tensors and 340 MB, on a local folder."""
    for engine in ("torch", "dcp"):
        ours = partial(rates, "--target", setup.folder, *_WORK, "--engine", engine)
        script = partial(bare, engine, setup.folder, _MODEL, _SCALE, _SAVES + 1)
        turns = {OURS: ours, "a bare script": script}
        medians = setup.in_turns(with_warm_cache(turns, 3 * GIB))
        for figure in RATES:
            yield medians.row(
                f"`{engine}` engine", figure, ["a bare script"], least=0.95, most=1.05
            )


def connector(setup: Setup) -> Iterator[Row]:
    """`dcp` with `--client s3torchconnector` on the same model, on MinIO in memory."""
    need("minio")

    def ours() -> Figures:
        with servers.s3("/dev/shm") as target:
            stack = ("--engine", "dcp", "--client", "s3torchconnector")
            return rates(*servers.flags(target), *_WORK, *stack)

    def script() -> Figures:
        with servers.s3("/dev/shm") as target:
            env = {f"AWS_{name.upper()}": value for name, value in target.options.items()}
            env = os.environ | env | {"AWS_ENDPOINT_URL": target.endpoint_url}
            words = ("connector", target.place, _MODEL, _SCALE, _SAVES + 1)
            return dict(json.loads(output_of(*_BARE, *words, env=env)))

    medians = setup.in_turns({OURS: ours, "a bare script": script})
    for figure in RATES:
        yield medians.row(
            "`dcp` with the connector", figure, ["a bare script"], least=0.9, most=1.1
        )


def bare(engine: str, parent: Path, workload: str, scale: float, saves: int) -> Figures:
    with tempfile.TemporaryDirectory(dir=parent) as folder:
        return dict(json.loads(output_of(*_BARE, engine, folder, workload, scale, saves)))
