"""All that one rank sets up, untimed, before its first save or load."""

import os
import socket
import time
from collections.abc import Callable
from typing import TypeVar

from msgspec import structs

from ckptbench import host
from ckptbench.analysis import latency
from ckptbench.analysis.schema import RankInfo, RankSample, Requests
from ckptbench.backends.meter import Tally
from ckptbench.backends.registry import open_store
from ckptbench.backends.store import largest_part_bytes
from ckptbench.engines.base import Role
from ckptbench.engines.registry import open_engine
from ckptbench.launch.link import Link
from ckptbench.measure.checkpoints import Checkpoints
from ckptbench.measure.group import Group
from ckptbench.measure.job import Job, Sample
from ckptbench.planning.image import Layout
from ckptbench.state.arena import Accelerator
from ckptbench.state.pattern import Pattern
from ckptbench.state.state import State
from ckptbench.strategies.process import WriterProcess

S = TypeVar("S", bound=RankSample)


class Bench:
    def __init__(self, link: Link, job: Job, open_device: Callable[[], Accelerator | None]) -> None:
        self.link, self.job, self.config = link, job, job.config
        self.rank = link.seat.rank
        role = Role(job.config, job.work, self.rank, job.saved)
        self.writer = WriterProcess(job.location, role) if job.needs_writer_process else None
        device = open_device()
        self.group = Group.join(link)
        with link.working("connecting"):
            self.store = open_store(job.location, job.config, link.meter)
            self.store.connect()
        self._idle_bytes = host.memory_bytes("VmRSS")
        with link.working("allocating its state"):
            self.state = self._new_state(role.layout, device)
            self.engine = open_engine(self.store, role)
        self.checkpoints = Checkpoints(self.store)
        self.group.barrier()
        self.origin_s = time.monotonic()
        link.meter.trace = job.config.trace

    def collect(self, phase: str, own: S, tally: Tally) -> tuple[list[S], Sample] | None:
        """Bring every rank's part of a save or load to rank 0. The others get `None`."""
        requests = [structs.replace(requests, phase=phase) for requests in tally.requests]
        own.trace = [structs.replace(s, start_s=s.start_s - self.origin_s) for s in tally.spans]
        parts: list[tuple[S, list[Requests], RankInfo]]
        parts = self.group.gather((own, requests, self._info()))
        if not parts:
            return None
        with self.link.working("inspecting the target"):
            storage = self.store.backend.describe()
        sample = Sample(
            requests=latency.merge(entry for _, entries, _ in parts for entry in entries),
            ranks=[info for _, _, info in parts],
            storage=storage,
        )
        return [part for part, _, _ in parts], sample

    def cpu_s(self) -> float:
        """Of this process and its writers, both the live and the ended ones."""
        return sum(map(host.cpu_s, (os.getpid(), *self.link.meter.helpers)))

    def _info(self) -> RankInfo:
        device = self.state.device
        return RankInfo(
            rank=self.rank,
            host=socket.gethostname(),
            pid=os.getpid(),
            device=device.name if device else "cpu",
            idle_host_bytes=self._idle_bytes,
            peak_host_bytes=host.memory_bytes("VmHWM")
            + sum(map(host.private_bytes, self.link.meter.helpers)),
            peak_device_bytes=device.peak_bytes() if device else 0,
        )

    def _new_state(self, layout: Layout, device: Accelerator | None) -> State:
        largest = max((file.size_bytes for file in layout.files), default=0)
        request_bytes = min(largest, largest_part_bytes(self.store.part_bytes_for(largest)))
        requests = sum(-(-file.size_bytes // self.store.part_bytes) for file in layout.files)
        return State(
            layout,
            Pattern(self.config.seed, self.config.data),
            device=device,
            buffer_bytes=request_bytes,
            buffers=max(1, min(self.config.concurrency, requests)),
            on_progress=self.link.meter.tick,
        )
