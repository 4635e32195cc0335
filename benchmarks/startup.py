"""Whole commands beside `import torch`."""

import sys
from collections.abc import Iterator
from functools import partial

from benchmarks.harness import COMMAND, Figures, Row, Setup, output_of, timed

_TINY = ("--workload", "gb", "--size-per-rank", "64KiB", "--ranks", 8, "--device", "cpu")


def commands(setup: Setup) -> Iterator[Row]:
    """A default run of 8 ranks with 64 KiB each; and the commands that load no torch."""

    def seconds(*command: object) -> Figures:
        return {"s": timed(partial(output_of, *command, cwd=setup.folder))}

    for name in ("old.json", "new.json"):
        seconds(*COMMAND, "run", *_TINY, "-o", name)
    (setup.folder / "many.toml").write_text('[[files]]\ncount = 1000000\nsize = "4KiB"\n')
    limits = {
        "8 ranks": (4, "run", *_TINY, "--no-save"),
        "`--help`": (0.4, "--help"),
        "`plan`": (0.4, "plan"),
        "`plan` for 1,000,000 files": (4, "plan", "--workload", "many.toml", "--ranks", 1),
        "`gate`": (0.4, "gate", "new.json", "--baseline", "old.json", "--max-slowdown", "9999%"),
    }
    ours = {name: partial(seconds, *COMMAND, *words) for name, (_, *words) in limits.items()}
    medians = setup.in_turns(
        ours | {"import torch": partial(seconds, sys.executable, "-c", "import torch")}
    )
    for name, (most, *_) in limits.items():
        yield medians.row(name, "s", ["import torch"], name, most=most)
