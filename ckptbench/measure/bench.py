"""All that one rank sets up, untimed, before its first save or load."""

import os
import socket
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

from msgspec import structs

from ckptbench import host
from ckptbench.analysis import latency
from ckptbench.analysis.schema import RankInfo, RankSample, Requests, StorageInfo
from ckptbench.backends.injector import arm
from ckptbench.backends.meter import Tally
from ckptbench.backends.registry import open_store
from ckptbench.backends.store import largest_part_bytes
from ckptbench.engines.base import Role
from ckptbench.engines.registry import open_engine
from ckptbench.launch.link import Link
from ckptbench.measure.checkpoints import Checkpoints
from ckptbench.measure.group import Group
from ckptbench.measure.job import Job, Sample
from ckptbench.planning.targets import Target
from ckptbench.state.arena import Accelerator
from ckptbench.state.cuda import CudaDevice
from ckptbench.state.pattern import Pattern
from ckptbench.state.state import State
from ckptbench.strategies.process import WriterProcess

S = TypeVar("S", bound=RankSample)


class Bench:
    def __init__(self, link: Link, job: Job, open_device: Callable[[], Accelerator | None]) -> None:
        self.link, self.job, self.config = link, job, job.config
        self.rank = link.seat.rank
        role = self._cast(job.shift)
        self._next_role = self._cast(job.shift + 1) if job.restore_step is None else role
        forks = job.needs_writer_process
        self.writer = WriterProcess(job.location, role, self.rank) if forks else None
        device = open_device()
        self.group = Group.join(link)
        with link.working("connecting"):
            self._make_own_folder()
            self.store = open_store(job.location, job.config, link.meter)
            self.store.connect()
        self._idle_bytes = host.memory_bytes("VmRSS")
        with link.working("allocating its state"):
            self.state = self._new_state(role, device)
            self.engine = open_engine(self.store, role)
        self._storage: StorageInfo | None = None
        self.checkpoints = Checkpoints(self.store)
        self.group.barrier()
        self.origin_s = time.monotonic()
        link.meter.trace = job.config.trace
        arm(link.meter, job.config.inject, self.rank)

    def play_another_host(self) -> None:
        """From now on hold the tensors of a rank whose files no cache of this host has seen."""
        if self._next_role.players != self.engine.role.players:
            with self.link.working("rebuilding its buffers"):
                self.state.layout = self._next_role.layout
                self.engine = open_engine(self.store, self._next_role)

    @contextmanager
    def reading_from(self, location: Target | None) -> Iterator[None]:
        own = self.store
        if location:
            self.store = self.engine.store = open_store(location, self.config, self.link.meter)
            self.store.connect()
        yield
        self.store = self.engine.store = own

    def collect(self, phase: str, own: S, tally: Tally) -> tuple[list[S], Sample] | None:
        """Bring every rank's part of a save or load to rank 0. The others get `None`."""
        requests = [structs.replace(requests, phase=phase) for requests in tally.requests]
        own.trace = [structs.replace(s, start_s=s.start_s - self.origin_s) for s in tally.spans]
        parts: list[tuple[S, list[Requests], RankInfo]]
        parts = self.group.gather((own, requests, self._info()))
        if not parts:
            return None
        with self.link.working("inspecting the target"):
            # Once: after a mount has gone, its folder would tell of the disk beneath it.
            self._storage = self._storage or self.store.backend.describe()
        sample = Sample(
            requests=latency.merge(entry for _, entries, _ in parts for entry in entries),
            ranks=[info for _, _, info in parts],
            storage=self._storage,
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
            cpus=host.usable_cpus(),
            first_cpu=min(os.sched_getaffinity(0)),
            device=device.name if device else "cpu",
            idle_host_bytes=self._idle_bytes,
            peak_host_bytes=host.memory_bytes("VmHWM")
            + sum(map(host.private_bytes, self.link.meter.helpers)),
            peak_device_bytes=device.peak_bytes() if device else 0,
        )

    def _cast(self, shift: int) -> Role:
        job, players = self.job, self.job.players(shift)
        return Role(
            job.config,
            job.work,
            players.index(self.rank),
            job.saved,
            players,
            job.commits(self.rank),
        )

    def _make_own_folder(self) -> None:
        job, own = self.job, self.job.own_folders
        if own and job.hosts[self.rank] in own.hosts and job.commits(self.rank):
            run_folder, name = job.location.parent()
            with open_store(run_folder, job.config) as store:
                store.backend.make_folder(name)
                for key, text in own.files.items():
                    store.backend.publish(key, memoryview(text.encode()))

    def _new_state(self, role: Role, device: Accelerator | None) -> State:
        """It has room for the rank that it plays later, too."""
        same = role.rank == self._next_role.rank
        layouts = [role.layout, role.layout if same else self._next_role.layout]
        layout = layouts[0]
        largest = max((file.size_bytes for each in layouts for file in each.files), default=0)
        request_bytes = min(largest, largest_part_bytes(self.store.part_bytes_for(largest)))
        requests = sum(-(-file.size_bytes // self.store.part_bytes) for file in layout.files)
        return State(
            layout,
            Pattern(self.config.seed, self.config.data),
            room_bytes=max(each.size_bytes for each in layouts),
            device=device,
            buffer_bytes=request_bytes,
            buffers=max(1, min(self.config.concurrency, requests)),
            on_progress=self.link.meter.tick,
        )


def device_for(link: Link, job: Job) -> Accelerator | None:
    return CudaDevice(link.seat.local_rank) if job.config.device == "cuda" else None
