"""How time and memory grow with ten times the work."""

from collections.abc import Iterator
from functools import partial

from benchmarks import fio
from benchmarks.harness import (
    ONCE,
    ONE_SAVE,
    OURS,
    RATES,
    Figures,
    Row,
    Setup,
    need,
    run_case,
    timed,
)

_FILES = '[[files]]\ncount = {}\nsize = "4KiB"\n'
_MODEL = "[model]\nhidden = 64\nffn = 64\nheads = 2\nkv_heads = 2\nvocabulary = 64\nlayers = {}\n"


def ten_times(setup: Setup) -> Iterator[Row]:
    """A 10 GiB file and 20,000 tensors, each beside a tenth."""
    pairs = {
        "a 10 GiB file": [
            ("--workload", "gb", "--size-per-rank", f"{n}GiB", *ONE_SAVE) for n in (10, 1)
        ],
        "20,000 tensors": [_written(setup, _MODEL, layers) for layers in (560, 56)],
    }
    for name, (large, small) in pairs.items():
        costs = {name: partial(_cost, setup, *large), "a tenth": partial(_cost, setup, *small)}
        medians = setup.in_turns(costs)
        for figure in ("whole run, s", "save and load, s", "MiB"):
            yield medians.row(name, figure, ["a tenth"], name, most=11)


def many_files(setup: Setup) -> Iterator[Row]:
    """10,000 files beside 1,000, and 64 ranks of `kb` beside 6: our growth beside fio's."""
    need("fio")

    def ours(*sizes: tuple[object, ...]) -> Figures:
        large, small = (_cost(setup, *options, "--keep-data") for options in sizes)
        return {f"growth of {name}": large[name] / small[name] for name in large}

    def theirs(*sizes: tuple[int, int]) -> Figures:
        seconds = []
        for jobs, files in sizes:
            how = fio.SYNCS["syncs last"], fio.READS["libaio × 32"]
            rates = fio.small_files(setup.folder, jobs, *how, files)
            seconds.append(sum(files / rates[name] for name in RATES))
        return {"growth of save and load, s": seconds[0] / seconds[1]}

    ranks = [("--workload", "kb", "--ranks", n, "--strategy", "sync", *ONCE) for n in (64, 6)]
    works = {
        "10,000 files": (
            [_written(setup, _FILES, count) for count in (10_000, 1000)],
            [(20, 10_000), (20, 1000)],
        ),
        "64 ranks of `kb`": (ranks, [(128, 64_000), (12, 6000)]),
    }
    for name, (own, fios) in works.items():
        medians = setup.in_turns({OURS: partial(ours, *own), "fio": partial(theirs, *fios)})
        yield medians.row(name, "growth of save and load, s", ["fio"], most=1)
        for figure in ("growth of whole run, s", "growth of MiB"):
            yield Row(f"{name}, {figure}", "the work's", medians.of(OURS, figure), 10, most=1.1)


def _cost(setup: Setup, *options: object) -> Figures:
    cases = []
    seconds = timed(lambda: cases.append(run_case("--target", setup.folder, *options)))
    [case], [rank, *_] = cases, cases[0]["ranks"]
    measured_s = case["saves"][0]["save_s"] + case["loads"][0]["load_s"]
    above_idle = (rank["peak_host_bytes"] - rank["idle_host_bytes"]) / 2**20
    return {"whole run, s": seconds, "save and load, s": measured_s, "MiB": above_idle}


def _written(setup: Setup, template: str, number: int) -> tuple[object, ...]:
    (path := setup.folder / f"{number}.toml").write_text(template.format(number))
    return "--workload", path, *ONE_SAVE
