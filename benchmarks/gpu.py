"""The snapshot of a GPU's state, beside a bare pinned copy and beside DCP's `async_save`."""

import statistics
from collections.abc import Iterator
from functools import partial

from benchmarks.harness import OURS, Figures, Lacking, Row, Setup, run_case, timed
from ckptbench.units import GIB


def snapshots(setup: Setup) -> Iterator[Row]:
    """1 GiB on one GPU."""
    import torch

    if not torch.cuda.is_available():
        raise Lacking("a GPU")
    source = torch.ones(GIB, dtype=torch.uint8, device="cuda")
    into = torch.ones(GIB, dtype=torch.uint8).pin_memory()

    def copy() -> None:
        into.copy_(source, non_blocking=True)
        torch.cuda.synchronize()

    def stall(engine: str) -> Figures:
        work = ("--target", setup.folder, "--workload", "gb", "--ranks", 1, "--device", "cuda")
        case = run_case(*work, "--engine", engine, "--strategy", "async", "--iterations", 3)
        return {"stall ms": 1000 * case["summary"]["stall_s"]["median"]}

    medians = setup.in_turns(
        {
            OURS: partial(stall, "native"),
            "a pinned copy": lambda: {
                "stall ms": 1000 * statistics.median(timed(copy) for _ in range(3))
            },
            "DCP's async_save": partial(stall, "dcp"),
        }
    )
    yield medians.row("`async` on a GPU", "stall ms", ["a pinned copy"], most=1.1)
    yield medians.row("`async` on a GPU", "stall ms", ["DCP's async_save"])
