"""Every crash point of Trainer's save on two ranks, beside ckpt-chaos."""

import re
import shutil
import subprocess
import sys
import time
from collections.abc import Iterator
from importlib.util import find_spec
from typing import Any
from xml.etree import ElementTree

from benchmarks.drills import command_of, drill
from benchmarks.harness import Lacking, Row, Setup
from benchmarks.record import ENV, JOBS, ONE_RANK, TWO_RANKS

_PEER, _PEERS_POINTS = "ckpt-chaos", 12
"""It samples the job's three saves evenly, and takes the same time for each point."""
_JOB = ("--steps", 14, "--every", 5, "--width", 256, "--layers", 2, "--dropout", 0.1, "--digest")
_RATE = "crash points a minute"


def beside_ckpt_chaos(setup: Setup) -> Iterator[Row]:
    """The kills of `--when every`: their speed, and the files at which each finds a failure."""
    if not find_spec("ckpt_chaos"):
        raise Lacking(f"the package {_PEER}")
    failures: dict[str, set[str]] = {"ours": set(), _PEER: set()}

    def ours() -> dict[str, float]:
        start_s, options = time.monotonic(), ("--when", "every", "--fault", "kill")
        result = drill(setup, command_of(TWO_RANKS, "trainer", *_JOB), *options)
        faults: list[dict[str, Any]] = result["cases"][0]["drill"]["faults"]
        failed = (f for f in faults if f["is_loss"] or f["outcome"] == "diverged")
        failures["ours"] |= {_file_in(each["where"]) for each in failed}
        return {_RATE: 60 * len(faults) / (time.monotonic() - start_s)}

    def peer() -> dict[str, float]:
        start_s, work, report = time.monotonic(), setup.folder / "work", setup.folder / "junit.xml"
        options = ("--ranks", 2, "--max-points", _PEERS_POINTS, "--result-file", "{out}/final.txt")
        job = (*ONE_RANK, JOBS / "trainer_job.py", "{out}", *_JOB)
        words = (sys.executable, "-m", "ckpt_chaos", "run", *options, "--work", work)
        command = list(map(str, (*words, "--junit", report, "--", *job)))
        subprocess.run(command, env=ENV, capture_output=True)
        seconds, cases = time.monotonic() - start_s, list(ElementTree.parse(report).getroot())
        events = (work / "reference/events.log.rank0").read_text().splitlines()
        failures[_PEER] |= {_next_file(each.attrib["name"], events) for each in cases if len(each)}
        shutil.rmtree(work)
        return {_RATE: 60 * _PEERS_POINTS / seconds}

    medians = setup.in_turns({"ours": ours, _PEER: peer}, rounds=min(setup.rounds, 3))
    yield medians.row("Trainer on two ranks", _RATE, [_PEER], ours="ours", least=3)
    own, theirs = failures["ours"], failures[_PEER]
    yield Row("files with a failure", _PEER, len(own), len(theirs), least=1)
    yield Row("of its failures, those that we find too", _PEER, len(own & theirs), len(theirs), 1)


def _next_file(label: str, events: list[str]) -> str:
    """The peer also kills before a `mkdir` of a folder that exists, which changes no state."""
    number = re.match(r"#(\d+)", label)
    names = (event.split("\t")[2] for event in events[int(number[1]) - 1 :]) if number else ()
    return next(filter(None, map(_file_in, names)), label)


def _file_in(text: str) -> str:
    """A temporary file has a random name, and counts as the file that it becomes."""
    names = re.findall(r"[\w-]*\.[a-z]\w+", text)
    return "model.safetensors" if names and names[-1].startswith(".tmp") else "".join(names[-1:])
