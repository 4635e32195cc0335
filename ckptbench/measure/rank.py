"""A rank's life in `run` and `restore`: all saves, with training between them, then all loads."""

import time
from concurrent.futures import wait

import msgspec

from ckptbench.launch.link import Link
from ckptbench.measure.bench import Bench
from ckptbench.measure.job import Job
from ckptbench.measure.loading import Loader
from ckptbench.measure.saving import OpenSave, Saver
from ckptbench.measure.trainer import Trainer


def main(link: Link, payload: bytes) -> None:
    job = msgspec.json.decode(payload, type=Job)
    bench = Bench(link, job)
    if job.save_steps():
        _save_all(bench)
        bench.play_another_host()
    loader = Loader(bench)
    for step in job.load_steps():
        loader.load(step)
    bench.group.barrier()


def _save_all(bench: Bench) -> None:
    steps = bench.job.save_steps()
    with bench.link.working("making its data"):
        bench.state.fill(steps[0])
    saver, trainer = Saver(bench), Trainer(bench)
    for step in steps:
        if bench.state.step < step:
            trainer.advance()
        trainer.time_quiet_steps()
        save = saver.start()
        _train(bench, trainer, save, last=step == steps[-1])
        save.close(trainer.take_pace())


def _train(bench: Bench, trainer: Trainer, save: OpenSave, *, last: bool) -> None:
    """Train from the moment that a save lets the trainer go on, until the next may start.

    The pass that changes the whole state would slow the save, so it comes only after the commit.
    """
    config, start_s = bench.config, time.monotonic()
    if save.overlaps:
        trainer.step(save.await_snapshot, busy=True)
    bench.state.mark()
    paced = config.interval_s is not None and not last
    end_s = start_s + save.snapshot_wait_s + ((config.interval_s or 0) if paced else 0)
    if config.compute == "train":
        bench.link.excuse(end_s + config.step_time_s - time.monotonic())
        while time.monotonic() < end_s or not (paced or save.committed.done()):
            trainer.step(busy=not save.committed.done())
    elif not last:
        end_s = end_s if paced else start_s + config.step_time_s
        bench.link.excuse(end_s - time.monotonic())
        if wait([save.committed], max(end_s - time.monotonic(), 0)).done:
            trainer.advance()
        bench.link.rest(end_s - time.monotonic())
    if paced:
        save.make_room()
