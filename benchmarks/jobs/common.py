"""What the example jobs share: their options, their model, and a timer of their own.

The jobs know nothing of ckptbench, and run in any environment that has their framework.
"""

import argparse
import json
import os
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager

import torch


def parser() -> argparse.ArgumentParser:
    options = argparse.ArgumentParser()
    options.add_argument("folder")
    options.add_argument("--steps", type=int, default=12)
    options.add_argument("--every", type=int, default=4)
    options.add_argument("--width", type=int, default=512)
    options.add_argument("--layers", type=int, default=4)
    options.add_argument("--step-s", type=float, default=0.0, help="a sleep in each step")
    options.add_argument("--device", default="cpu")
    options.add_argument("--flush", action="store_true", help="sync after each timed save")
    options.add_argument("--timer", help="a file for the job's own times")
    return options


def layers(options: argparse.Namespace) -> torch.nn.Module:
    torch.manual_seed(0)
    width = options.width
    return torch.nn.Sequential(*(torch.nn.Linear(width, width) for _ in range(options.layers)))


def rank() -> int:
    return int(os.environ.get("RANK", "0"))


@contextmanager
def timed(options: argparse.Namespace, kind: str, step: int = 0) -> Iterator[None]:
    start_s = time.monotonic()
    yield
    _note(options, kind, step, time.monotonic() - start_s)
    if options.flush and kind == "save":
        subprocess.run(["sync", "--file-system", options.folder], check=True)
        _note(options, "durable", step, time.monotonic() - start_s)


def note_age(options: argparse.Namespace, step: int) -> None:
    """Note the time since the kernel started this process."""
    if options.timer:
        with open("/proc/self/stat") as file:
            started_s = int(file.read().rpartition(") ")[2].split()[19]) / os.sysconf("SC_CLK_TCK")
        _note(options, "age", step, time.clock_gettime(time.CLOCK_BOOTTIME) - started_s)


def _note(options: argparse.Namespace, kind: str, step: int, seconds: float) -> None:
    if options.timer:
        with open(options.timer, "a") as file:
            print(json.dumps({"kind": kind, "step": step, "rank": rank(), "s": seconds}), file=file)
