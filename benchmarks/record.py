"""`ckptbench record` beside the jobs' own timers, known sleeps, and the same job unrecorded."""

import json
import os
import shlex
import shutil
import statistics
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from benchmarks.harness import COMMAND, Figures, Row, Setup, output_of
from tests.support.stackjobs import QUIET_RAY

JOBS = Path(__file__).parent / "jobs"
ONE_RANK = (sys.executable,)
_TORCHRUN = (*ONE_RANK, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1")
TWO_RANKS = (*_TORCHRUN, "--nproc-per-node=2")
ENV = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
_SHAPE = ("--width", 1536, "--steps", 25, "--step-s", 0.1)
# A process's peak memory starts from its parent's, so a small parent measures it.
_PRINT_USAGE = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], stdout=subprocess.DEVNULL, check=True)
print(*resource.getrusage(resource.RUSAGE_CHILDREN)[:3])
"""
_TIMING_THEIR_RESTART = ("titan", "library", "ray")
# Each with its package, its launcher, its job, and the checkpoint of its step 24.
_STACKS = {
    "`torch.save`": ("torch", ONE_RANK, ("plain",), "24"),
    "safetensors": ("safetensors", ONE_RANK, ("plain", "--safetensors"), "24"),
    "Trainer": ("accelerate", TWO_RANKS, ("trainer",), "checkpoint-24"),
    "Accelerate": ("accelerate", ONE_RANK, ("accelerate",), "checkpoints/checkpoint_5"),
    "Lightning": ("lightning", ONE_RANK, ("lightning",), "epoch=0-step=24.ckpt"),
    "DCP": ("torch", TWO_RANKS, ("fsdp",), "step-24"),
    "DCP's thread": ("torch", TWO_RANKS, ("fsdp", "--background", "thread"), "step-24"),
    "DCP's process": ("torch", TWO_RANKS, ("fsdp", "--background", "process"), "step-24"),
    "torchtitan": ("torchtitan", TWO_RANKS, ("titan",), "checkpoint/step-24"),
    "torchsnapshot": ("torchsnapshot", ONE_RANK, ("library", "torchsnapshot"), "step-24"),
    "torch_checkpointing": (
        "torch_checkpointing",
        ONE_RANK,
        ("library", "torch-checkpointing"),
        "step-24",
    ),
    "Ray Train": ("ray", ONE_RANK, ("ray",), "run/checkpoint_2*"),
    "DeepSpeed": ("deepspeed", TWO_RANKS, ("deepspeed",), "global_step24"),
    "Megatron": ("megatron", TWO_RANKS, ("megatron",), "step-24"),
    "Megatron, async": ("megatron", TWO_RANKS, ("megatron", "--background"), "step-24"),
}


def _record(setup: Setup, *command: object) -> dict[str, Any]:
    result = setup.folder / "job.json"
    with tempfile.TemporaryDirectory(prefix="ray", ignore_cleanup_errors=True) as home:
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        env = ENV | QUIET_RAY | {"HOME": home, "RAY_TMPDIR": home}
        output_of(*COMMAND, "record", "-o", result, "--", *command, env=env)
    return dict(json.loads(result.read_text())["cases"][0])


def _fresh(setup: Setup) -> tuple[Path, Path]:
    folder, timer = setup.folder / "out", setup.folder / "timer"
    shutil.rmtree(folder, ignore_errors=True)
    timer.unlink(missing_ok=True)
    return folder, timer


def own_times_s(timer: Path, kind: str) -> list[float]:
    """For each save, the time of the job's slowest rank."""
    sums: Counter[tuple[int, int]] = Counter()
    for entry in map(json.loads, timer.read_text().splitlines()):
        if entry["kind"] == kind:
            sums[entry["step"], entry["rank"]] += entry["s"]
    steps = sorted({step for step, _ in sums})
    return [max(seconds for (own, _), seconds in sums.items() if own == step) for step in steps]


def accuracy(setup: Setup) -> Iterator[Row]:
    """A recording of each stack beside the job's own timer and its files; then known sleeps."""
    for name, (package, launcher, (job, *options), last) in _STACKS.items():
        if not find_spec(package):
            print(f"  {name} is not installed", file=sys.stderr)
            continue
        folder, timer = _fresh(setup)
        script = JOBS / f"{job}_job.py"
        saves = _record(setup, *launcher, script, folder, *_SHAPE, "--timer", timer, *options)[
            "saves"
        ]
        own_s = own_times_s(timer, "save")
        yield Row(f"{name}, saves", "its own count", len(saves), len(own_s), least=1, most=1)
        newest = max(folder.glob(last))
        files = [each for each in (newest, *newest.rglob("*")) if each.is_file()]
        sizes = saves[5]["stored_bytes"], sum(file.stat().st_size for file in files)
        yield Row(f"{name}, bytes", "the disk", *sizes, least=0.99, most=1.01)
        pairs = zip((save["stall_s"] for save in saves), own_s, strict=False)
        ours_s, theirs_s = max(pairs, key=lambda pair: abs(pair[0] - pair[1]) / max(pair[1], 0.2))
        margin = max(0.05, 0.01 / theirs_s)
        limits = {"least": round(1 - margin, 3), "most": round(1 + margin, 3)}
        yield Row(f"{name}, worst stall, ms", "its timer", 1e3 * ours_s, 1e3 * theirs_s, **limits)
        if job in _TIMING_THEIR_RESTART:
            timer.unlink()
            more = (*_SHAPE, "--steps", 26, "--timer", timer, *options)
            restart_s = _record(setup, *launcher, script, folder, *more)["summary"]["restart_s"]
            own_s = own_times_s(timer, "age")
            yield Row(f"{name}, `restart_s`", "its timer", restart_s, own_s[0], 0.95, 1.05)
    yield from _known_sleeps(setup)


def _known_sleeps(setup: Setup) -> Iterator[Row]:
    folder, _ = _fresh(setup)
    sleeps = ("--in-s", 0.5, "--before-s", 0.3, "--behind-s", 0.2, "--evaluation-s", 0.4)
    shape = ("--width", 64, "--steps", 45, "--every", 8, "--step-s", 0.05)
    saves = _record(setup, *ONE_RANK, JOBS / "plain_job.py", folder, *shape, *sleeps)["saves"]
    known = {"stall_s": 0.5, "outside_s": 0.3, "slowdown_s": 0.2, "lost_s": 1, "evaluation_s": 0.4}
    for figure, seconds in known.items():
        found_s = statistics.median((save | save["recorded"])[figure] for save in saves)
        yield Row(f"`{figure}`", "a known sleep", found_s, seconds, least=0.9, most=1.1)


def many_saves(setup: Setup) -> Iterator[Row]:
    """The time and the memory with which `report` reads a spool of 50,000 saves, and of 5,000."""

    def cost(saves: int) -> tuple[float, float]:
        (folder, _), spool = _fresh(setup), setup.folder / f"spool-{saves}"
        job = shlex.join((*ONE_RANK, str(JOBS / "manysaves_job.py"), str(folder), str(saves)))
        # A recorder that is killed leaves its spool.
        recorder = (*COMMAND, "record", "--spool", spool, "--", "sh", "-c", f"{job}; kill -9 $PPID")
        subprocess.run(list(map(str, recorder)), env=ENV, cwd=setup.folder, check=False)
        report = (*COMMAND, "report", spool, "-o", setup.folder / f"{saves}.json")
        usage = output_of(*ONE_RANK, "-c", _PRINT_USAGE, *report)
        user_s, system_s, peak_kib = map(float, usage.split())
        return user_s + system_s, peak_kib / 1024

    for unit, many, few in zip(("CPU s", "MiB"), cost(50_000), cost(5_000), strict=True):
        yield Row(f"50,000 saves, {unit}", "5,000 saves", many, few, most=11)


def overhead(setup: Setup) -> Iterator[Row]:
    """A million tiny steps, small saves and large saves, with and without the recorder."""

    def turn(recorder: tuple[object, ...], *options: object) -> Figures:
        folder, _ = _fresh(setup)
        command = (*recorder, *ONE_RANK, JOBS / "overhead_job.py", folder, *options)
        return dict(json.loads(output_of(*command, env=ENV)))

    def in_turns(*options: object, rounds: int | None = None) -> tuple[Figures, Figures]:
        recorder = (*COMMAND, "record", "-o", setup.folder / "job.json", "--")
        contenders = {
            "with": partial(turn, recorder, *options),
            "without": partial(turn, (), *options),
        }
        medians = setup.in_turns(contenders, rounds)
        names = medians.runs["with"][0]
        ours, bare = ({name: medians.of(side, name) for name in names} for side in contenders)
        return ours, bare

    def row(work: str, figure: str, both: tuple[Figures, Figures], allowed: float) -> Row:
        ours, bare = (side[figure] for side in both)
        return Row(f"{work}, {figure}", "unrecorded", ours, bare, most=round(1 + allowed / bare, 3))

    steps = in_turns("--steps", 1_000_000, rounds=3)
    yield row("a step", "step µs", steps, 20)
    yield row("100,000 steps", "early MiB", steps, 20)
    yield row("1,000,000 steps", "MiB", steps, 20)
    for name, tensors, elements in (("2,000 tensors", 2000, 256), ("512 MiB", 128, 2**20)):
        saves = in_turns("--saves", 9, "--tensors", tensors, "--elements", elements)
        yield row(name, "save ms", saves, max(5, 0.01 * saves[1]["save ms"]))
    copies = in_turns("--saves", 100, "--tensors", 4, "--elements", 2**21, "--copies")
    yield row("100 saves of a new copy of 32 MiB", "final MiB", copies, 20)
