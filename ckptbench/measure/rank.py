"""A rank's life in `run` and `restore`: all saves, with training between them, then all loads."""

import time

import msgspec

from ckptbench.launch.link import Link
from ckptbench.measure.bench import Bench
from ckptbench.measure.commit import Committer
from ckptbench.measure.job import Job
from ckptbench.measure.loading import load
from ckptbench.measure.saving import OpenSave
from ckptbench.state.arena import Accelerator
from ckptbench.state.cuda import CudaDevice
from ckptbench.strategies.registry import open_strategy


def main(link: Link, payload: bytes) -> None:
    job = msgspec.json.decode(payload, type=Job)
    measure(link, job, CudaDevice(link.seat.local_rank) if job.config.device == "cuda" else None)


def measure(link: Link, job: Job, device: Accelerator | None) -> None:
    bench = Bench(link, job, device)
    if job.save_steps():
        _save_all(bench)
    for step in job.load_steps():
        load(bench, step)
    bench.group.barrier()


def _save_all(bench: Bench) -> None:
    steps = bench.job.save_steps()
    with bench.link.working("making its data"):
        strategy = open_strategy(bench.config.strategy, bench.engine)
        bench.state.fill(steps[0])
    committer = Committer(bench)
    for step in steps:
        save = OpenSave(bench, strategy, committer)
        _train(bench, save, last=step == steps[-1])
        save.close()


def _train(bench: Bench, save: OpenSave, *, last: bool) -> None:
    """From the moment that the trainer may go on, until it may start the next save."""
    config, start_s = bench.config, time.monotonic()
    with bench.link.working("taking a step"):
        bench.state.advance()
    if config.interval_s is None:
        bench.link.rest(start_s + config.step_time_s - time.monotonic())
    elif not last:
        bench.link.rest(start_s + config.interval_s - time.monotonic())
        save.make_room()
