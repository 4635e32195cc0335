"""`async-process`: a snapshot in shared memory, which a long-lived process writes."""

import multiprocessing
import os
import traceback
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import Connection
from typing import Any

from ckptbench import host
from ckptbench.backends.injector import arm
from ckptbench.backends.meter import Meter
from ckptbench.backends.registry import open_store
from ckptbench.backends.remote import RemoteMeter, serve_meter, writer_died
from ckptbench.engines.base import Files, InFlight, Role, done
from ckptbench.engines.registry import open_engine
from ckptbench.errors import CkptbenchError, message_of
from ckptbench.planning.targets import Target
from ckptbench.state.arena import HostArena
from ckptbench.strategies.base import Means, Strategy


class WriterProcess:
    """Forked from a rank before CUDA, gloo or a storage client starts, so it has torch loaded."""

    def __init__(self, location: Target, role: Role, rank: int) -> None:
        self._rank = rank
        self.memory_fd = host.memory_file("snapshot")  # `/dev/shm` is tiny in most containers.
        self._orders, their_orders = multiprocessing.Pipe()
        self.meter_line, their_line = multiprocessing.Pipe()
        parent_pid = os.getpid()
        if os.fork() == 0:
            try:
                host.die_with_parent(parent_pid)
                host.set_process_name(f"ckpt-writer-{rank}")
                self._serve(their_orders, their_line, location, role)
            finally:
                os._exit(1)
        their_orders.close()
        their_line.close()

    def ask(self, *order: object) -> Any:
        try:
            self._orders.send(order)
            answer = self._orders.recv()
        except (EOFError, OSError):
            raise writer_died() from None
        if isinstance(answer, BaseException):
            raise answer
        return answer

    def _serve(self, orders: Connection, line: Connection, location: Target, role: Role) -> None:
        meter = Meter()
        serve_meter(line, meter)
        try:
            orders.recv()  # The rank has sized the memory.
            snapshot = HostArena(role.layout.snapshot_bytes, meter.tick, self.memory_fd)
            engine = open_engine(open_store(location, role.config, meter), role)
            engine.prepare_write(snapshot)
            engine.store.connect()
            meter.trace = role.config.trace
            arm(meter, role.config.inject, self._rank)
            orders.send(None)
            while True:
                orders.send(engine.write(snapshot, *orders.recv()))
        except Exception as error:
            ours = error if isinstance(error, CkptbenchError) else CkptbenchError(message_of(error))
            ours.add_note(f"\nIn its writer process:\n{traceback.format_exc()}")
            orders.send(ours)
            orders.recv()


class InProcess(Strategy):
    def __init__(self, means: Means) -> None:
        super().__init__(means)
        assert means.writer
        self._writer = means.writer
        self._remote = RemoteMeter(self._writer.meter_line, self.engine.store.meter)
        self._snapshot = self.state.new_snapshot(self._writer.memory_fd)
        self._threads = ThreadPoolExecutor(2, thread_name_prefix="writer")
        self._threads.submit(self._ask).result()

    def start(self, folder: str) -> InFlight:
        self.state.arena.copy_to(self._snapshot)
        return InFlight(done(None), self._threads.submit(self._ask, folder, self.state.step))

    def _ask(self, *order: object) -> Files:
        answer = self._threads.submit(self._writer.ask, *order)
        self._remote.follow(answer)
        files: Files = answer.result()
        return files
