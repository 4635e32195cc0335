"""A GPU's state beside a bare pinned copy, DCP's `async_save`, and the same state on the host."""

import statistics
from collections.abc import Iterator
from functools import partial

from benchmarks.harness import OURS, RATES, Figures, Lacking, Row, Setup, run_case, timed
from ckptbench.units import GIB

_STALL = "stall ms"
_COPY, _HOST = "a pinned copy", "the same from host memory"
_HOST_KB = "the same files from host memory"
_DCP, _TUNED_DCP = "DCP's async_save", "DCP's async_save with a pinned stager"


def snapshots(setup: Setup, device: str = "cuda", size_bytes: int = GIB) -> Iterator[Row]:
    """1 GiB, and 1,000 files of 4 KiB, on one GPU."""
    import torch

    on_gpu = device == "cuda"
    if on_gpu and not torch.cuda.is_available():
        raise Lacking("a GPU")
    source = torch.ones(size_bytes, dtype=torch.uint8, device=device)
    into = torch.ones(size_bytes, dtype=torch.uint8, pin_memory=on_gpu)

    def copy() -> None:
        into.copy_(source, non_blocking=True)
        if on_gpu:
            torch.cuda.synchronize()

    large = ("--workload", "gb", "--size-per-rank", size_bytes, "--iterations", 3)
    small = ("--workload", "kb")

    def measure(engine: str, strategy: str, device: str, *work: object) -> Figures:
        method = ("--engine", engine, "--strategy", strategy, "--device", device, "--ranks", 1)
        summary = run_case("--target", setup.folder, *work, *method)["summary"]
        rates = zip(RATES, (summary["save_mb_s"], summary["load_mb_s"]), strict=True)
        return {_STALL: 1000 * summary["stall_s"]["median"], **dict(rates)}

    medians = setup.in_turns(
        {
            OURS: partial(measure, "native", "async", device, *large),
            _COPY: lambda: {_STALL: 1000 * statistics.median(timed(copy) for _ in range(3))},
            _DCP: partial(measure, "dcp", "async", device, *large),
            _TUNED_DCP: partial(measure, "dcp", "async", device, *large, "--dcp-stager", "reused"),
            "sync": partial(measure, "native", "sync", device, *large),
            _HOST: partial(measure, "native", "sync", "cpu", *large),
            "kb": partial(measure, "native", "sync", device, *small),
            _HOST_KB: partial(measure, "native", "sync", "cpu", *small),
        }
    )
    yield medians.row("`async`", _STALL, [_COPY], most=1.1)
    for peer in (_DCP, _TUNED_DCP):
        yield medians.row("`async`", _STALL, [peer], most=1.0)
    for figure in RATES:
        yield medians.row("`sync`", figure, [_HOST], "sync", least=0.95)
    for figure in RATES:
        yield medians.row("`kb`", figure, [_HOST_KB], "kb", least=0.95)
