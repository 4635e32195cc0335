"""The long-lived process that writes a rank's snapshots under `async-process`."""

import multiprocessing
import os
import traceback
from multiprocessing.connection import Connection
from typing import Any

from ckptbench import host
from ckptbench.backends.meter import Meter
from ckptbench.errors import CkptbenchError, message_of
from ckptbench.planning.targets import Target
from ckptbench.rank.engines.base import Role, StepFolder, open_engine, share_access
from ckptbench.rank.engines.torchgroup import meet, start_torch
from ckptbench.rank.state.arena import HostBlock
from ckptbench.rank.state.cuda import hide_gpus
from ckptbench.transfer.injector import arm
from ckptbench.transfer.remotemeter import serve_meter, writer_died
from ckptbench.transfer.store import open_store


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
                hide_gpus()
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
            snapshot = HostBlock(role.snapshot_bytes, meter.tick, self.memory_fd)
            store = open_store(location, role.config, meter)
            share_access(store, role.config)
            if role.config.calls_torch_distributed:
                start_torch(meet(), name="writers")
            engine = open_engine(role)
            engine.prepare_write(snapshot, store)
            store.connect()
            meter.trace = role.config.trace
            arm(meter, role.config.inject, self._rank)
            orders.send(None)
            while True:
                match orders.recv():
                    case key, step:
                        orders.send(engine.write(snapshot, StepFolder(store, key), step))
                    case ():  # A save is about to start.
                        store.reconnect()
                        orders.send(None)
        except Exception as error:
            ours = error if isinstance(error, CkptbenchError) else CkptbenchError(message_of(error))
            ours.add_note(f"\nIn its writer process:\n{traceback.format_exc()}")
            orders.send(ours)
            orders.recv()
