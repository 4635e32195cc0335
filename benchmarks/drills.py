"""Drills of jobs whose fate is known, and a drill's time beside the job's own."""

import json
import shutil
import subprocess
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.harness import COMMAND, Row, Setup, output_of, timed
from benchmarks.record import ENV, JOBS, ONE_RANK, TWO_RANKS
from benchmarks.release import RELEASE, sources
from tests.support.command import ROOT

RESUMED, OVER, CANNOT, WRONG = "resumed", "started-over", "cannot-start", "wrong-state"
BY_CHANCE = f"{RESUMED} {CANNOT}"
"""ext4 begins to write a file that replaces another at once, and may be done before the cut."""
_ALWAYS = ("step", "save-start", "mid-save", "before-commit", "after-save")
_SAFE = dict.fromkeys((*_ALWAYS, "delete"), RESUMED)
_KEEPS_ALL = dict.fromkeys(_ALWAYS, RESUMED)
_IN_A_SAVE = ("save-start", "mid-save", "before-commit")
HABITS = {
    "safe": _SAFE,
    "in-place": _KEEPS_ALL | {"save-start": CANNOT, "mid-save": CANNOT},
    "deletes-first": _SAFE | dict.fromkeys((*_IN_A_SAVE, "delete"), OVER),
    "never-syncs": _SAFE | {"after-save": CANNOT},
    "forgets-optimizer": dict.fromkeys(_SAFE, WRONG),
    "never-resumes": dict.fromkeys(_SAFE, OVER),
}
"""For each habit of `habits_job.py`, the outcome of each moment of the default list."""
ANY_DATA = ("--allow", "data,random-state")
"""Lightning begins its epoch's data again, and these drills are about what a crash destroys."""
_DCP = ("fsdp", "--resume-newest", "--background", "thread")
STACKS = {
    "Trainer": (
        (ONE_RANK, "trainer", "--keep", 1),
        _SAFE | dict.fromkeys((*_IN_A_SAVE, "last-file", "after-save"), CANNOT),
    ),
    "Lightning": ((ONE_RANK, "lightning", "--last", "copy"), _SAFE | {"after-save": BY_CHANCE}),
    "DeepSpeed": (
        (TWO_RANKS, "deepspeed"),
        _KEEPS_ALL | {"last-file": RESUMED, "after-save": f"{CANNOT} {OVER}"},
    ),
    "DCP": (
        (TWO_RANKS, *_DCP),
        _KEEPS_ALL | dict.fromkeys((*_IN_A_SAVE, "last-file", "background"), CANNOT),
    ),
}


def command_of(launcher: tuple[object, ...], job: str, *options: object) -> tuple[object, ...]:
    return *launcher, JOBS / f"{job}_job.py", "{folder}", "--steps", 20, *options


def outcomes(result: dict[str, Any]) -> dict[str, str]:
    return {fault["when"]: fault["outcome"] for fault in result["cases"][0]["drill"]["faults"]}


def is_as_known(result: dict[str, Any], known: dict[str, str]) -> bool:
    found = outcomes(result)
    return found.keys() == known.keys() and all(found[w] in known[w].split() for w in known)


def drill(setup: Setup, command: tuple[object, ...], *options: object, cwd: Path = ROOT) -> Any:
    target = setup.folder / "target"
    words = (*COMMAND, "drill", "--json", "--no-save", "--target", target, *options, "--", *command)
    env = ENV | {"PYTHONPATH": str(cwd)}
    done = subprocess.run(list(map(str, words)), cwd=cwd, env=env, capture_output=True, text=True)
    if done.returncode not in (0, 4):
        raise RuntimeError(done.stderr)
    shutil.rmtree(target)
    return dict(json.loads(done.stdout))


def _right(
    setup: Setup, name: str, command: tuple[object, ...], known: dict[str, str], *options: str
) -> Row:
    right = sum(is_as_known(drill(setup, command, *options), known) for _ in range(setup.rounds))
    work = f"{name}: drills with all {len(known)} outcomes right"
    return Row(work, "all drills", right, setup.rounds, least=1)


def known_habits(setup: Setup) -> Iterator[Row]:
    """The default list on six plain jobs, once for each round."""
    for habit, known in HABITS.items():
        yield _right(setup, habit, command_of(ONE_RANK, "habits", "--habit", habit), known)


def real_stacks(setup: Setup) -> Iterator[Row]:
    """The default list on Trainer, Lightning, DeepSpeed and DCP, once for each round."""
    for name, (job, known) in STACKS.items():
        yield _right(setup, name, command_of(*job), known, *ANY_DATA)


def time_taken(setup: Setup) -> Iterator[Row]:
    """The default list, beside the same start-ups and steps with no drill."""
    command = command_of(ONE_RANK, "habits", "--width", 1024)
    folder = setup.folder / "plain"
    faults: list[dict[str, Any]] = []

    def drilled() -> dict[str, float]:
        start_s = time.monotonic()
        faults[:] = drill(setup, command)["cases"][0]["drill"]["faults"]
        return {"s": time.monotonic() - start_s}

    def start(steps: int) -> None:
        output_of(*(folder if w == "{folder}" else w for w in command), "--steps", steps, env=ENV)

    def plain() -> dict[str, float]:
        total_s = 0.0
        for fault in faults:
            folder.mkdir()
            total_s += timed(partial(start, fault["step"]))
            total_s += timed(partial(start, fault["step"] // 4 * 4 + 3))
            shutil.rmtree(folder)
        return {"s": total_s}

    medians = setup.in_turns({"drill": drilled, "the job": plain}, rounds=3)
    yield medians.row("the default list", "s", ["the job"], ours="drill", most=1.3)


def cost_of_comparing(setup: Setup) -> Iterator[Row]:
    """A drill of 100 M parameters, beside that of release 2.0, which compared no steps."""
    command = command_of(ONE_RANK, "habits", "--width", 5000)

    def seconds(source: Path) -> dict[str, float]:
        return {"s": timed(partial(drill, setup, command, "--when", "step", cwd=source))}

    turns = {name: partial(seconds, source) for name, source in sources(setup).items()}
    yield setup.in_turns(turns, rounds=3).row("a kill between saves", "s", [RELEASE], most=1.1)


def safe_at_every_point(setup: Setup) -> Iterator[Row]:
    """`--when every` on a safe job, once for each round."""
    command = command_of(ONE_RANK, "habits")
    cases = (drill(setup, command, "--when", "every")["cases"][0] for _ in range(setup.rounds))
    passed = sum(case["status"] == "ok" for case in cases)
    yield Row("drills that a safe job passes", "all drills", passed, setup.rounds, least=1)
