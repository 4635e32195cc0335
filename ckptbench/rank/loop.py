"""A rank's life in `run` and `restore`: the saves, with training between them, and the loads."""

import math
import time
from collections import deque
from concurrent.futures import wait

import msgspec

from ckptbench.launch.assignment import Assignment
from ckptbench.launch.link import Link
from ckptbench.rank.bench import Bench
from ckptbench.rank.loading import Loader
from ckptbench.rank.saving import OpenSave, Saver
from ckptbench.rank.trainer import Trainer


def main(link: Link, payload: bytes) -> None:
    assignment = msgspec.json.decode(payload, type=Assignment).rewritten(link.secrets.reveal)
    bench = Bench(link, assignment)
    if assignment.config.duration_s:
        _endure(bench, assignment.config.duration_s)
    else:
        steps = assignment.save_steps()
        if steps:
            saves = _Saves(bench)
            for step in steps:
                saves.take(step, last=step == steps[-1])
        if assignment.load_steps():
            bench.play_another_host()
            loader = Loader(bench)
            bench.run_between()
            for step in assignment.load_steps():
                loader.load(step)
    link.beat_once()
    bench.group.leave()


def _endure(bench: Bench, duration_s: float) -> None:
    """Save until the time is up. Each checkpoint is loaded once, just before retention takes it."""
    config, saves, loader = bench.config, _Saves(bench), Loader(bench)
    unread: deque[int] = deque()
    end_s = math.inf
    for step in bench.assignment.save_steps():
        measured = not bench.assignment.is_warmup(step)
        if measured:
            end_s = min(end_s, time.monotonic() + duration_s)
        last = bench.group.from_first(time.monotonic() + (config.interval_s or 0) >= end_s, bool)
        saves.take(step, last=last)
        last = last or bench.group.from_first(time.monotonic() >= end_s, bool)
        if measured and config.has_loads:
            unread.append(step)
        while unread and (last or len(unread) >= (config.keep_last or 1)):
            bench.run_between()
            with bench.playing_another_host():
                if not loader.load(unread[0]):
                    bench.link.await_end()  # The coordinator stops us, and keeps the evidence.
            with bench.link.working("making its data"):
                bench.state.go_on_from(unread.popleft())
        if last:
            return


class _Saves:
    def __init__(self, bench: Bench) -> None:
        with bench.link.working("making its data"):
            bench.state.fill(bench.assignment.first_step)
        self._bench, self._saver, self._trainer = bench, Saver(bench), Trainer(bench)

    def take(self, step: int, *, last: bool) -> None:
        if self._bench.state.step < step:
            self._trainer.advance()
        self._trainer.time_quiet_steps()
        save = self._saver.start()
        _train(self._bench, self._trainer, save, last=last)
        save.close(self._trainer.take_pace())


def _train(bench: Bench, trainer: Trainer, save: OpenSave, *, last: bool) -> None:
    """Train from the moment that a save lets the trainer go on, until the next may start.

    The pass that changes the whole state would slow the save, so it comes only after the commit.
    """
    config, start_s = bench.config, time.monotonic()
    if save.overlaps:
        trainer.step(save.await_snapshot, busy=True)
    bench.state.mark()
    paced = config.interval_s is not None and not last
    end_s = start_s + save.snapshot_wait_s
    if paced:
        end_s += config.interval_s or 0
    if config.compute == "train":
        bench.link.excuse(end_s + config.step_time_s - time.monotonic())
        while time.monotonic() < end_s or not (paced or save.committed.done()):
            trainer.step(busy=not save.committed.done())
    elif not last:
        if not paced:
            end_s = start_s + config.step_time_s
        bench.link.excuse(end_s - time.monotonic())
        if wait([save.committed], max(end_s - time.monotonic(), 0)).done:
            trainer.advance()
        bench.link.rest(end_s - time.monotonic())
    if paced:
        save.make_room()
