"""All that one rank sets up, untimed, before its first save or load."""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager

from ckptbench import host
from ckptbench.backends.meter import Tally
from ckptbench.checkpoints.steps import Checkpoints, step_folder
from ckptbench.launch.assignment import Assignment, Sample
from ckptbench.launch.link import Link
from ckptbench.planning.targets import Target
from ckptbench.rank.between import run_between
from ckptbench.rank.collector import Collector, S, open_gpu
from ckptbench.rank.engines.base import Engine, Role, StepFolder, open_engine, share_access
from ckptbench.rank.engines.group import RankGroup
from ckptbench.rank.engines.torchgroup import start_torch
from ckptbench.rank.state.cuda import CudaDevice
from ckptbench.rank.state.pattern import Pattern
from ckptbench.rank.state.state import State
from ckptbench.rank.strategies.writerprocess import WriterProcess
from ckptbench.transfer.extents import largest_part_bytes
from ckptbench.transfer.injector import arm
from ckptbench.transfer.store import OpenStore, open_store


class Bench:
    def __init__(self, link: Link, assignment: Assignment) -> None:
        self.link, self.assignment, self.config = link, assignment, assignment.config
        self.rank = link.seat.rank
        role = self._cast(assignment.shift)
        self._next_role = self._cast(assignment.shift + 1) if assignment.swaps_hosts else role
        forks = assignment.needs_writer_process
        self.writer = WriterProcess(assignment.location, role, self.rank) if forks else None
        device = open_gpu(link, assignment.config.device)
        gpu_id = device.uuid if device and assignment.config.wants_nccl else None
        with link.starting("meeting the other ranks"):
            self.group = RankGroup.join(link.listen_fd)
            if assignment.config.calls_torch_distributed:
                start_torch(self.group.store, gpu_id=gpu_id)
        with link.working("connecting"):
            self._make_own_folder()
            self.store = self.connect(assignment.location)
            self.load_store = self.store
            if (for_loads := self.config.for_loads) != self.config and self.config.has_loads:
                self.load_store = open_store(assignment.location, for_loads, link.meter)
                self.load_store.connect()
        self._collector = Collector(link, self.group, self.store, device)
        with link.working("allocating its state"):
            self.state = self._new_state(role, device)
        with link.starting("setting its engine up"):
            self.engine = open_engine(role)
        self._next_engine: Engine | None = None
        self.checkpoints = Checkpoints(self.store)
        self.group.barrier()
        self.origin_s = time.monotonic() - assignment.elapsed_s
        link.meter.trace = assignment.config.trace
        arm(link.meter, assignment.config.inject, self.rank)

    def play_another_host(self) -> None:
        """From now on hold the tensors of a rank whose files no cache of this host has seen."""
        if self._next_role.players != self.engine.role.players:
            with self.link.working("rebuilding its buffers"):
                self.state.rearrange(self._next_role.layout)
                self.engine = self._next_engine = self._next_engine or open_engine(self._next_role)

    @contextmanager
    def playing_another_host(self) -> Iterator[None]:
        """Do so for one load between two saves."""
        own = self.engine
        self.play_another_host()
        yield
        if self.engine is not own:
            self.engine = own
            self.state.rearrange(own.layout)

    def connect(self, location: Target) -> OpenStore:
        store = open_store(location, self.config, self.link.meter)
        share_access(store, self.config)
        store.connect()
        return store

    def folder(self, step: int) -> StepFolder:
        return StepFolder(self.store, step_folder(step))

    def collect(self, phase: str, own: S, tally: Tally) -> tuple[list[S], Sample] | None:
        """Bring every rank's part of a save or load to rank 0. The others get `None`."""
        return self._collector.collect(phase, own, tally, self.origin_s)

    def run_between(self) -> None:
        assignment = self.assignment
        run_between(
            self.link,
            self.group,
            assignment.between,
            assignment.hosts,
            assignment.config.hang_timeout_s,
        )

    def cpu_s(self) -> float:
        """Add up the CPU time of this process and its writers, live or ended."""
        return sum(map(host.cpu_s, (os.getpid(), *self.link.meter.helpers)))

    def _cast(self, shift: int) -> Role:
        assignment, players = self.assignment, self.assignment.players(shift)
        return Role(
            assignment.config,
            assignment.work,
            players.index(self.rank),
            assignment.saved,
            players,
            assignment.commits(self.rank),
            (self.link.seat.local_rank, self.link.seat.local_world_size),
            assignment.engine_code,
        )

    def _make_own_folder(self) -> None:
        assignment, own = self.assignment, self.assignment.own_folders
        if own and assignment.hosts[self.rank] in own.hosts and assignment.commits(self.rank):
            run_folder, name = assignment.location.parent()
            with open_store(run_folder, assignment.config) as store:
                store.make_durable_folder(name)
                for key, text in own.files.items():
                    store.backend.publish(key, memoryview(text.encode()))

    def _new_state(self, role: Role, device: CudaDevice | None) -> State:
        """Allocate the state, with room for the rank that this process plays later."""
        same = role.rank == self._next_role.rank
        layouts = [role.layout, role.layout if same else self._next_role.layout]
        layout = layouts[0]
        largest = max((file.size_bytes for each in layouts for file in each.files), default=0)
        stores = self.store, self.load_store
        part_bytes = max(store.part_bytes_for(largest) for store in stores)
        request_bytes = min(largest, largest_part_bytes(part_bytes))
        requests = max(
            min(
                store.workers.count, sum(-(-f.size_bytes // store.part_bytes) for f in layout.files)
            )
            for store in stores
        )
        packed = self.config.engine_spec.is_ceiling  # No other engine does I/O through the buffers.
        return State(
            layout,
            Pattern(self.config.seed, self.config.data),
            separate=not packed,
            room_bytes=max(each.size_bytes for each in layouts),
            device=device,
            buffer_bytes=request_bytes if packed else 0,
            buffers=max(1, requests) if packed else 1,
            on_progress=self.link.meter.tick,
        )
