"""The checks of `make gpu-check`, each of which runs the real command."""

import json
import math
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks import gpu
from benchmarks.harness import COMMAND, Lacking, Row, Setup
from benchmarks.record import JOBS, own_times_s
from ckptbench.specs.engines import ENGINES
from ckptbench.units import GIB, MIB, format_duration

_TOTAL_S, _COMMAND_S, _BENCHMARK_S = 460, 120, 150
_MODEL = ("--workload", "llama-tiny", "--hang-timeout", 45)
_SHORT = ("--iterations", 2, "--keep-last", 2)
_OWN_ENGINE = """
import torch.distributed.checkpoint as dcp

DTENSORS = True

def save(state, folder):
    dcp.save(state, checkpoint_id=folder)

def load(state, folder):
    dcp.load(state, checkpoint_id=folder)
"""
_SAVE_WEIGHTS = """
import sys, torch

library, folder = sys.argv[1:]
names = ("mlp.up_proj", "mlp.down_proj", "self_attn.q_proj", "self_attn.o_proj")
weights = {f"model.layers.0.{name}.weight": torch.randn(1024, 1024) for name in names}
if library == "dcp":
    import torch.distributed.checkpoint as dcp
    dcp.save({"model": weights}, checkpoint_id=folder, no_dist=True)
else:
    from safetensors.torch import save_file
    save_file(weights, f"{folder}/model.safetensors")
"""


class Line(NamedTuple):
    check: str
    verdict: str
    detail: str


class Checks:
    def __init__(self, device: str, output: Path, target: Path) -> None:
        self._device, self._output, self._target = device, output, target
        self._end_s = time.monotonic() + _TOTAL_S
        self._on_cpu = device == "cpu"
        # A CPU only keeps the list working, so it gets less data.
        self._work = (*_MODEL, "--target", target, *("--scale", 0.01) * self._on_cpu)

    def lines(self) -> Iterator[Line]:
        """A GPU host with several GPUs gives two ranks one each, and so NCCL where it is wanted."""
        (self._target / "own_engine.py").write_text(_OWN_ENGINE)
        engines = {name: spec.strategies for name, spec in ENGINES.items()}
        for name, strategies in (*engines.items(), ("own_engine.py", engines["native"][:2])):
            if name in ENGINES and not ENGINES[name].is_installed:
                yield Line(name, "skipped", "it is not installed")
                continue
            sweep = ("--engine", name, "--strategy", ",".join(each.name for each in strategies))
            ranks = 2 if self._on_cpu or _gpu_count() > 1 else 1
            options = (*self._work, *_SHORT, *sweep, "--ranks", ranks)
            yield from self._check(name.removesuffix(".py"), "run", *options)[0]
        yield from self._shared_gpu_and_reshard()
        sweep = ("--strategy", "sync,async,async-overlap", "--compute", "train", "--ranks", 1)
        yield from self._check("train", "run", *self._work, *_SHORT, *sweep)[0]
        drill = ("--steps", 6, "--save-every", 2, "--crash-at", 5, "--strategy", "async")
        yield from self._check("drill", "drill", *self._work, *drill, "--ranks", 2)[0]
        yield from self._recordings()
        yield from self._job_drills()
        yield from self._replicas()
        yield from self._benchmark()

    def _recordings(self) -> Iterator[Line]:
        for job, package in (("trainer", "accelerate"), ("lightning", "lightning")):
            name = f"record-{job}"
            if not find_spec(package):
                yield Line(name, "skipped", "it is not installed")
                continue
            folder, timer = self._target / name, self._target / f"{name}.timer"
            script = (sys.executable, JOBS / f"{job}_job.py", folder, "--timer", timer)
            one_gpu = os.environ.get("CUDA_VISIBLE_DEVICES", "0").partition(",")[0]
            command = (*script, "--device", self._device)
            lines, cases = self._check(name, "record", job=command, CUDA_VISIBLE_DEVICES=one_gpu)
            if cases and cases[0]["status"] == "ok":
                seen, own = len(cases[0]["saves"]), len(own_times_s(timer, "save"))
                if seen != own or "partly-recorded" in str(cases[0]["warnings"]):
                    lines = [Line(name, "FAILED", f"{seen} of its {own} saves were seen in full")]
            yield from lines

    def _job_drills(self) -> Iterator[Line]:
        """A sound job must come back as the same run, and one that forgets a generator must not."""
        one_gpu = os.environ.get("CUDA_VISIBLE_DEVICES", "0").partition(",")[0]
        script = (sys.executable, JOBS / "resuming_job.py", "{folder}", "--device", self._device)
        for name, words, known in (("sound", (), []), ("random", ("random",), ["random-state"])):
            options = ("--target", self._target / f"drill-{name}", "--when", "step")
            job, check = (*script, *words), f"drill-{name}"
            lines, cases = self._check(
                check, "drill", *options, job=job, CUDA_VISIBLE_DEVICES=one_gpu
            )
            if cases and cases[0]["status"] == "ok":
                found = [each["kind"] for each in cases[0]["drill"]["faults"][0]["differences"]]
                verdict = "ok" if found == known else "FAILED"
                lines = [Line(check, verdict, f"it differs in {', '.join(found) or 'nothing'}")]
            yield from lines

    def _replicas(self) -> Iterator[Line]:
        """Load files that the libraries wrote, whole and in slices, in every way of reading."""
        for library in ("dcp", "safetensors"):
            name = f"replicas-{library}"
            if library == "safetensors" and not find_spec(library):
                yield Line(name, "skipped", "it is not installed")
                continue
            folder = self._target / name
            _save_weights(library, folder)
            for suffix, slices in (("", ()), ("-tp", ("--tp", 2))):
                options = ("--ranks", 2, "--iterations", 1, *slices)
                yield from self._check(name + suffix, "restore", folder, *options)[0]

    def _shared_gpu_and_reshard(self) -> Iterator[Line]:
        one_gpu = os.environ.get("CUDA_VISIBLE_DEVICES", "0").partition(",")[0]
        sweep = ("--engine", "native,dcp", "--strategy", "async", "--ranks", 2, "--keep-data")
        options = (*self._work, *_SHORT, *sweep)
        lines, cases = self._check("shared-gpu", "run", *options, CUDA_VISIBLE_DEVICES=one_gpu)
        yield from lines
        for case in cases:
            name = f"reshard-{case['config']['engine']}"
            if case["status"] == "ok":
                others = ("--ranks", 3, "--tp", 3)
                yield from self._check(name, "restore", case["location"], *others)[0]
            else:
                yield Line(name, "not run", "its checkpoint was not saved")

    def _check(
        self, name: str, *arguments: object, job: Sequence[object] = (), **env: str
    ) -> tuple[list[Line], list[Any]]:
        """Run one command, and keep its result and its output. Returns a line for each case."""
        result, log = self._output / f"{name}.json", self._output / f"{name}.log"
        ending = ("--", *job) if job else ("--device", self._device)
        command = list(map(str, (*COMMAND, *arguments, "-v", "-o", result, *ending)))
        allowed_s = min(_COMMAND_S, self._end_s - _BENCHMARK_S / 2 - time.monotonic())
        if allowed_s <= 0:
            return [Line(name, "not run", "the time was up")], []
        with log.open("w") as output:
            running = subprocess.Popen(
                command, cwd=self._target, env=os.environ | env, stdout=output, stderr=output
            )
            try:
                running.wait(allowed_s)
            except subprocess.TimeoutExpired:
                running.terminate()
                running.wait()
                if allowed_s < _COMMAND_S:
                    return [Line(name, "not run", "the time was up")], []
        cases = json.loads(result.read_text())["cases"] if result.exists() else []
        lines = [_line_of(name, case) for case in cases]
        said = log.read_text().splitlines()
        lines += [Line(name, "skipped", text) for text in said if "skipping " in text]
        if running.returncode and all(line.verdict != "FAILED" for line in lines):
            errors = [text for text in said if text.startswith("error: ")] or said or [""]
            lines.append(Line(name, "FAILED", errors[-1]))
        return lines, cases

    def _benchmark(self) -> Iterator[Line]:
        left_s = self._end_s - time.monotonic()
        setup = Setup(self._target, 1 if self._on_cpu or left_s < _BENCHMARK_S else 3)
        size_bytes = 64 * MIB if self._on_cpu else GIB
        try:
            rows = _within(left_s, lambda: list(gpu.snapshots(setup, self._device, size_bytes)))
        except TimeoutError as error:
            yield Line("benchmark", "not run", str(error))
            return
        except (Lacking, RuntimeError) as error:
            last_words = str(error).strip().rpartition("\n")[2]
            yield Line("benchmark", "FAILED", "it needs " * isinstance(error, Lacking) + last_words)
            return
        setup.keep(rows, self._output / "benchmarks/gpu.json")
        for row in rows:
            verdict = "ran" if self._on_cpu else verdict_on(row)
            target = f"≥ {row.least}" if row.least else f"≤ {row.most}"
            span = "{:.2f} to {:.2f}; ".format(*row.interval) if row.interval else ""
            detail = f"{row.ratio:.2f}× {row.beside} ({span}a GPU's target: {target})"
            yield Line(f"benchmark: {row.work.replace('`', '')}", verdict, detail)


def verdict_on(row: Row) -> str:
    """A miss fails the check only if its whole interval misses the target."""
    if row.met:
        return "ok"
    low, high = row.interval or (0, math.inf)
    return "MISSED" if high < (row.least or 0) or low > (row.most or math.inf) else "unclear"


def _line_of(name: str, case: dict[str, Any]) -> Line:
    engine, strategy = case["config"]["engine"].removesuffix(".py"), case["config"]["strategy"]
    if name.startswith("replicas"):
        check = f"{name}: {case['config']['safetensors_load']}"
    else:
        check = f"{name}: {strategy}" if engine in name else f"{name}: {engine}, {strategy}"
    if case["status"] != "ok":
        return Line(check, "FAILED", case["error"].partition("\n")[0])
    times = ((phase, case["summary"][f"{phase}_s"]) for phase in ("stall", "save", "load"))
    figures = (f"{phase} {format_duration(each['median'])}" for phase, each in times if each)
    return Line(check, "ok", ", ".join(figures))


def _save_weights(library: str, folder: Path) -> None:
    """Write from a process of its own: DCP would start CUDA in this one."""
    command = [sys.executable, "-c", _SAVE_WEIGHTS, library, folder]
    folder.mkdir()
    subprocess.run(command, check=True, env=os.environ | {"CUDA_VISIBLE_DEVICES": ""})


def _gpu_count() -> int:
    import torch

    return torch.cuda.device_count()


def _within(seconds: float, call: Callable[[], Any]) -> Any:
    def give_up(*_: object) -> None:
        raise TimeoutError("the time was up")

    signal.signal(signal.SIGALRM, give_up)
    signal.alarm(max(int(seconds), 1))
    try:
        return call()
    finally:
        signal.alarm(0)
