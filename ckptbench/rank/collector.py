"""Bring each rank's part of a save or a load to rank 0."""

import os
import socket
from typing import TypeVar

from msgspec import structs

from ckptbench import host
from ckptbench.analysis.figures import endpoints, latency
from ckptbench.analysis.schema import RankInfo, RankSample
from ckptbench.backends.meter import Tally
from ckptbench.launch.assignment import Sample
from ckptbench.launch.link import Link
from ckptbench.rank.engines.group import RankGroup
from ckptbench.rank.state.cuda import CudaDevice, hide_gpus
from ckptbench.transfer.store import OpenStore

S = TypeVar("S", bound=RankSample)
_MOST_TRACED_RANKS = 64


class Collector:
    """Make it before the rank allocates its tensors, as it notes the idle rank's memory."""

    def __init__(
        self, link: Link, group: RankGroup, store: OpenStore, device: CudaDevice | None
    ) -> None:
        self._link, self._group, self._store, self._device = link, group, store, device
        self._idle_bytes, self._numa_nodes = host.resident_bytes(), host.numa_nodes()
        self._barrier_s = group.barrier_s()

    def collect(
        self, phase: str, own: S, tally: Tally, origin_s: float
    ) -> tuple[list[S], Sample] | None:
        """Rank 0 gets all the parts, and the others `None`."""
        requests = [structs.replace(requests, phase=phase) for requests in tally.requests]
        spans = tally.spans if own.rank < _MOST_TRACED_RANKS else []
        own.trace = [structs.replace(span, start_s=span.start_s - origin_s) for span in spans]
        uses = [structs.replace(use, phase=phase) for use in tally.endpoints]
        parts: list[tuple[S, Tally, RankInfo]]
        part = own, Tally(requests=requests, endpoints=uses), self._info()
        parts = self._group.gather(part, tuple[type(own), Tally, RankInfo])  # type: ignore[misc]
        if not parts:
            return None
        with self._link.working("inspecting the target"):
            storage = self._store.backend.describe()
        sample = Sample(
            requests=latency.merge(entry for _, seen, _ in parts for entry in seen.requests),
            endpoints=endpoints.merge(use for _, seen, _ in parts for use in seen.endpoints),
            ranks=[info for _, _, info in parts],
            storage=storage,
        )
        return [part for part, _, _ in parts], sample

    def _info(self) -> RankInfo:
        device = self._device
        return RankInfo(
            rank=self._link.seat.rank,
            host=socket.gethostname(),
            pid=os.getpid(),
            cpus=host.usable_cpus(),
            first_cpu=min(os.sched_getaffinity(0)),
            numa_nodes=self._numa_nodes,
            barrier_s=self._barrier_s,
            device=device.name if device else "cpu",
            gpu_uuid=device.uuid if device else None,
            idle_host_bytes=self._idle_bytes,
            peak_host_bytes=host.peak_resident_bytes()
            + sum(map(host.private_bytes, self._link.meter.helpers)),
            peak_device_bytes=device.peak_bytes() if device else 0,
        )


def open_gpu(link: Link, device: str) -> CudaDevice | None:
    if device != "cuda":
        hide_gpus()
        return None
    with link.starting("starting CUDA"):
        return CudaDevice(link.seat.local_rank)
