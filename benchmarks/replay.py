"""Predictions from a recording, beside the real job on the same store."""

import json
import shutil
import statistics
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.harness import COMMAND, OURS, Figures, Row, Setup, need, output_of
from benchmarks.record import ENV, JOBS, ONE_RANK, TWO_RANKS, own_times_s
from benchmarks.slowdisk import slow_disk
from ckptbench.backends.local import posix
from tests.advice.paste import pasted
from tests.support import servers
from tests.support.link import behind_link

_DISK_MB_S = 50
_MIB = 2**20
_EVERY, _SAVES = 4, 3
_GAIN_ROUNDS = 3
"""Each takes minutes."""


class Job(NamedTuple):
    launcher: tuple[object, ...]
    script: str
    options: tuple[object, ...]
    resumes_with: tuple[object, ...] = ()

    def command(self, folder: object, *more: object) -> tuple[object, ...]:
        shape = ("--steps", _EVERY * _SAVES, "--every", _EVERY)
        return *self.launcher, JOBS / f"{self.script}_job.py", folder, *shape, *self.options, *more


_RESUME = ("--resume", _EVERY * _SAVES)
_JOBS = {
    "Trainer": Job(ONE_RANK, "trainer", ("--width", 1024)),
    "Lightning": Job(ONE_RANK, "lightning", ("--width", 1536, "--last", "link")),
    "DeepSpeed": Job(TWO_RANKS, "deepspeed", ("--width", 1536)),
    "FSDP2": Job(TWO_RANKS, "fsdp", ("--width", 1536, "--background", "thread"), _RESUME),
}
_ON_S3 = {
    "Lightning": Job(ONE_RANK, "lightning", ("--width", 768)),
    "FSDP2": Job(TWO_RANKS, "fsdp", ("--width", 768), _RESUME),
}
_FIGURES = {"stall_s": "stall", "save_s": "to durable", "load_s": "resume"}
Times = dict[str, float]


def _record(setup: Setup, name: str, *command: object, env: dict[str, str] = ENV) -> Path:
    path = setup.folder / f"{name}.json"
    output_of(*COMMAND, "record", "-o", path, "--", *command, env=env)
    return path


def _case(path: Path) -> dict[str, Any]:
    return dict(json.loads(path.read_text())["cases"][0])


def _on_a_fast_disk(setup: Setup, job: Job, *more: object) -> Path:
    path = _record(setup, "job", *job.command(setup.folder / "fast", *more))
    shutil.rmtree(setup.folder / "fast")
    return path


def _replay(recording: Path, *options: object) -> dict[str, Any]:
    words = ("run", "--workload", recording, "--iterations", 3, "--json", "--no-save", *options)
    return dict(json.loads(output_of(*COMMAND, *words, env=ENV)))


def _medians(case: dict[str, Any]) -> Times:
    return {figure: case["summary"][figure]["median"] for figure in _FIGURES}


def _really(
    setup: Setup, job: Job, place: object, *more: object, env: dict[str, str] = ENV
) -> Times:
    """Run the job, and resume it. One that does not sync is synced right after each save."""
    timer = setup.folder / "timer"
    timer.unlink(missing_ok=True)
    flush = ("--flush",) if isinstance(place, Path) and job.script != "fsdp" else ()
    saved = _record(setup, "real", *job.command(place, "--timer", timer, *flush, *more), env=env)
    durable_s = own_times_s(timer, "durable") or [s["save_s"] for s in _case(saved)["saves"]]
    times = {"stall_s": own_times_s(timer, "save"), "save_s": durable_s}
    if isinstance(place, Path):
        _evict(place)
    resume = job.resumes_with
    if job.script == "lightning":
        resume = ("--resume-from", f"{place}/epoch=0-step={_EVERY * _SAVES}.ckpt")
    one_more = ("--steps", _EVERY * _SAVES + 1, "--every", 1000)
    resumed = _record(setup, "real", *job.command(place, *more, *resume, *one_more), env=env)
    times["load_s"] = [_case(resumed)["loads"][0]["load_s"]]
    return {figure: statistics.median(each) for figure, each in times.items()}


def _evict(folder: Path) -> None:
    for path in (path for path in folder.rglob("*") if path.is_file()):
        with path.open("rb") as file:
            posix.evict(file.fileno())


def _rows(work: str, predicted: Times, real: Times) -> Iterator[Row]:
    for figure, noun in _FIGURES.items():
        margin = round(max(0.2, 0.1 / real[figure]), 2)
        limits = {"least": max(1 - margin, 0), "most": 1 + margin}
        yield Row(f"{work}, {noun}, s", "the job", predicted[figure], real[figure], **limits)


def on_a_slow_disk(setup: Setup) -> Iterator[Row]:
    """Four jobs, recorded on a fast disk, then replayed and really run on one of 50 MB/s."""
    with slow_disk(setup.folder, _DISK_MB_S) as disk:
        for name, job in _JOBS.items():
            pace = ("--step-s", 0.3 if job.script == "fsdp" else 0.05)
            recording = _on_a_fast_disk(setup, job, *pace)
            engine = _case(recording)["config"]["engine"]
            [case] = _replay(recording, "--target", disk.path, "--engine", engine)["cases"]
            yield from _rows(name, _medians(case), _really(setup, job, disk.path / "run", *pace))
            shutil.rmtree(disk.path / "run")


@contextmanager
def _two_stores() -> Iterator[tuple[Any, dict[str, str]]]:
    """`wide` has 80 MB/s, but 5 for each connection. `narrow` has 30 MB/s."""
    need("minio")
    with ExitStack() as stack:
        server = stack.enter_context(servers.s3("/dev/shm"))
        links = {"wide": {"rate": 80e6, "connection_rate": 5e6}, "narrow": {"rate": 30e6}}
        behind = {
            name: stack.enter_context(behind_link(server, **rates)) for name, rates in links.items()
        }
        yield server, {name: target.endpoint_url for name, target in behind.items()}


def _reaching(server: Any, url: str) -> dict[str, str]:
    keys = {f"AWS_{name.upper()}": value for name, value in server.options.items()}
    return ENV | keys | {"AWS_ENDPOINT_URL": url}


def on_two_stores(setup: Setup) -> Iterator[Row]:
    """Two jobs on two S3 stores, of which the one with more bandwidth is slower for one stream."""
    with _two_stores() as (server, urls):
        targets = [f"--storage-option={key}={value}" for key, value in server.options.items()]
        for store, url in urls.items():
            targets += [f"--target={store}={server.place}/{store}"]
            targets += [f"--storage-option={store}:endpoint_url={url}"]
        for name, job in _ON_S3.items():
            result = setup.folder / "stores.json"
            replayed = _replay(_on_a_fast_disk(setup, job), *targets, "-o", result)
            real = {}
            for store, url in urls.items():
                place = f"{server.place}/{name}-{store}"
                real[store] = _really(setup, job, place, env=_reaching(server, url))
                case = next(c for c in replayed["cases"] if c["config"]["target"] == store)
                yield from _rows(f"{name} on {store}", _medians(case), real[store])
            yield from _named_stores(name, result, real)


def _named_stores(name: str, result: Path, real: dict[str, Times]) -> Iterator[Row]:
    conclusions = json.loads(output_of(*COMMAND, "compare", result, "--json"))["conclusions"]
    coordinators = {
        each["metric"]: each["leader"] for each in conclusions if each["setting"] == "target"
    }
    for figure, noun in _FIGURES.items():
        faster, slower = sorted(real, key=lambda store: real[store][figure])
        if real[slower][figure] >= 1.3 * real[faster][figure]:
            is_right = coordinators[figure] == faster
            yield Row(f"{name}, {noun}: {faster} is named", "the job", is_right, 1, least=1)


# The FSDP2 job's own options for the lines that a diagnosis prints.
_FSDP_OPTIONS = {
    "a background save": ("--background", "thread"),
    "4 writer threads": ("--threads", 4),
    "16 writer threads": ("--threads", 16),
    "the plan cache": ("--plan-cache",),
    "a writer process": ("--background", "process"),
    "a reused stager": ("--reuse-stager",),
}


def promised_gains(setup: Setup) -> Iterator[Row]:
    """The gain that `diagnose` promises a job on the slow disk, beside the job after the paste."""
    pace = ("--step-s", 1, "--steps", 7 * _EVERY)
    jobs = {
        "Lightning": Job(ONE_RANK, "lightning", ("--width", 1536, "--last", "copy", *pace)),
        "FSDP2": Job(TWO_RANKS, "fsdp", ("--width", 1536, *pace)),
    }
    with slow_disk(setup.folder, 4 * _DISK_MB_S) as disk:
        for name, job in jobs.items():
            paste = _Paste(setup, job, disk.path)
            turns = {OURS: paste.promised, "the job": paste.real}
            medians = setup.in_turns(turns, min(setup.rounds, _GAIN_ROUNDS))
            work = f"{name} with {' and '.join(paste.kept) or 'no change'}"
            yield medians.row(work, "the stall's gain", ["the job"], least=0.75, most=1.25)


class _Paste:
    """A job that takes the changes of its latest diagnosis."""

    def __init__(self, setup: Setup, job: Job, disk: Path) -> None:
        self._job, self._disk, self._timer = job, disk, setup.folder / "timer"
        self._recording = _on_a_fast_disk(setup, job, "--steps", 2 * _EVERY + 1)
        self.kept: list[str] = []
        self._lines: list[str] = []

    def promised(self) -> Figures:
        words = ("diagnose", "--workload", self._recording, "--target", self._disk, "--json")
        found = json.loads(output_of(*COMMAND, *words, "--no-save", env=ENV))["diagnosis"]["job"]
        self.kept = [change["name"] for change in found["changes"] if change["is_kept"]]
        self._lines = [line for change in found["changes"] for line in change["lines"]]
        for change in found["changes"]:
            print(f"  {change['name']}: {change['why_not'] or 'kept'}", file=sys.stderr)
        after = found["changed"] if found["stall_gain"] else found["today"]
        return _gain(found["today"]["stall_s"], after["stall_s"])

    def real(self) -> Figures:
        return _gain(self._stall_s(self._job), self._stall_s(self._changed_job()))

    def _changed_job(self) -> Job:
        job, folder = self._job, self._timer.parent
        if job.script == "fsdp":
            options = [option for change in self.kept for option in _FSDP_OPTIONS[change]]
            return job._replace(options=(*job.options, *options))
        shutil.copy(JOBS / "common.py", folder)
        source = (JOBS / f"{job.script}_job.py").read_text()
        (folder / "changed_job.py").write_text(pasted(source, self._lines))
        return job._replace(script=str(folder / "changed"))

    def _stall_s(self, job: Job) -> float:
        self._timer.unlink(missing_ok=True)
        output_of(*job.command(self._disk / "run", "--timer", self._timer), env=ENV)
        shutil.rmtree(self._disk / "run")
        return statistics.median(own_times_s(self._timer, "save")[1:])


def _gain(before_s: float, after_s: float) -> Figures:
    return {"before, s": before_s, "after, s": after_s, "the stall's gain": before_s / after_s}


def past_the_dirty_limit(setup: Setup) -> Iterator[Row]:
    """`advise` from a tenth of a Trainer job, whose whole checkpoint the page cache cannot hold."""
    job = Job(ONE_RANK, "trainer", ("--width", 2048))
    recording, result = _on_a_fast_disk(setup, job), setup.folder / "tenth.json"
    with slow_disk(setup.folder, _DISK_MB_S) as disk:
        disk.limit_dirty_pages(150 * _MIB)
        _replay(recording, "--target", disk.path, "--scale", 0.1, "-o", result)
        words = ("advise", recording, result, "--gpus", 1, "--json")
        forecast = json.loads(output_of(*COMMAND, *words))["choices"][0]["worst"]
        real = _really(setup, job, disk.path / "run")
    for figure, field in zip(_FIGURES, ("cost_s", "save_s", "load_s"), strict=True):
        work = f"from a tenth, {_FIGURES[figure]}, s"
        yield Row(work, "the job", forecast[field], real[figure], least=0.75, most=1.25)
