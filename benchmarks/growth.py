"""Ten times the work must take no more than ten times the time and the memory."""

from collections.abc import Iterator
from functools import partial

from benchmarks.harness import ONCE, ONE_SAVE, Figures, Row, Setup, run_case, timed

_FILES = '[[files]]\ncount = {}\nsize = "4KiB"\n'
_MODEL = "[model]\nhidden = 64\nffn = 64\nheads = 2\nkv_heads = 2\nvocabulary = 64\nlayers = {}\n"


def ten_times(setup: Setup) -> Iterator[Row]:
    """A 10 GiB file, 10,000 files and 20,000 tensors, each beside a tenth; and 64 ranks."""

    def cost(*options: object) -> Figures:
        cases = []
        seconds = timed(lambda: cases.append(run_case("--target", setup.folder, *options)))
        [case], [rank, *_] = cases, cases[0]["ranks"]
        measured_s = case["saves"][0]["save_s"] + case["loads"][0]["load_s"]
        above_idle = (rank["peak_host_bytes"] - rank["idle_host_bytes"]) / 2**20
        return {"whole run, s": seconds, "save and load, s": measured_s, "MiB": above_idle}

    def written(template: str, number: int) -> tuple[object, ...]:
        (path := setup.folder / f"{number}.toml").write_text(template.format(number))
        return "--workload", path, *ONE_SAVE

    pairs = {
        "a 10 GiB file": [
            ("--workload", "gb", "--size-per-rank", f"{n}GiB", *ONE_SAVE) for n in (10, 1)
        ],
        "10,000 files": [written(_FILES, count) for count in (10_000, 1000)],
        "20,000 tensors": [written(_MODEL, layers) for layers in (560, 56)],
        "64 ranks of `kb`": [
            ("--workload", "kb", "--ranks", n, "--strategy", "sync", *ONCE) for n in (64, 6)
        ],
    }
    for name, (large, small) in pairs.items():
        medians = setup.in_turns({name: partial(cost, *large), "a tenth": partial(cost, *small)})
        for figure in ("whole run, s", "save and load, s", "MiB"):
            yield medians.row(name, figure, ["a tenth"], name, most=11)
