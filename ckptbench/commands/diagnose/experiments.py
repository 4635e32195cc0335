"""Plan variants of the user's case: with other settings, less data or plain files."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from ckptbench.planning.cases import Capacity, CasePlan, Planner
from ckptbench.planning.config import Config
from ckptbench.planning.methods import data_files
from ckptbench.specs.engines import NATIVE
from ckptbench.specs.strategies import SYNC
from ckptbench.workloads.image import PAGE_BYTES
from ckptbench.workloads.kinds import Synthetic, Workload
from ckptbench.workloads.synthetic import FileGroup, SyntheticWork

Changes = Mapping[str, Any]
PLAIN = {"engine": NATIVE.name, "strategy": SYNC.name}
"""The changes that take the user's engine and strategy out."""
_OWN_FILES = {"size_per_rank_bytes": None, "whole_job": False}


def is_plain(config: Config) -> bool:
    """Tell whether a case has no engine or strategy to take out."""
    return config.engine_spec.is_ceiling and config.strategy_spec.blocks


class Traffic(NamedTuple):
    """What one rank asks of the storage in a full-size save."""

    request_bytes: int
    """The mean size of a request, weighted by size."""
    requests: int
    """The number of requests of that size that would hold the rank's bytes."""


class Experiments:
    """Plans the cases of a diagnosis. `start` is the user's own, at full size."""

    def __init__(self, planner: Planner, capacity: Capacity) -> None:
        self._planner, self._capacity = planner, capacity
        [self.start] = planner.plan(capacity).cases
        config, work = self.start.config, self.start.work
        self.full_bytes = work.payload_bytes()
        self.ranks = config.ranks
        self._packed_files = None
        """The number of files of each rank, if the engine packs tensors into files of its own."""
        if config.engine_spec.files_per_rank:
            self._packed_files = (data_files(config, work) or 0) // config.ranks
            self._files = [
                (self.full_bytes // self.ranks // self._packed_files, self._packed_files)
            ]
        else:
            kinds = work.kinds_of_file(work.heaviest_ranks()[0])
            self._files = [(file.payload_bytes, count) for file, count in kinds]

    def traffic(self, part_bytes: int) -> Traffic:
        """Work out one rank's requests if its files are cut into parts of this size."""
        total_bytes = max(sum(size * count for size, count in self._files), 1)
        weighted = sum(min(size, part_bytes) * size * count for size, count in self._files)
        request_bytes = max(weighted // total_bytes, 1)
        return Traffic(request_bytes, math.ceil(total_bytes / request_bytes))

    def own(self, name: str, changes: Changes, size_bytes: float) -> CasePlan:
        """Plan the user's workload, shrunk to about this payload."""
        workload, job = self.start.workload, self.start.work.job
        assert workload
        if (share := size_bytes / max(self.full_bytes, 1)) < 1:
            if isinstance(job, SyntheticWork):
                groups = tuple(_shrunk(group, share) for group in job.groups)
                workload = Synthetic(workload.name, "", groups)
                changes = {**changes, "size_per_rank_bytes": None}
            else:
                changes = {**changes, "scale": (self.start.config.scale or 1) * share}
        return self._plan(name, changes, workload)

    def plain(self, name: str, changes: Changes, size_bytes: float) -> CasePlan:
        """Plan the same bytes in as many files, without the user's engine and strategy."""
        if not (count := self._packed_files):
            return self.own(name, {**changes, **PLAIN}, size_bytes)
        payload_bytes = self.own(name, {}, size_bytes).work.payload_bytes()
        return self.equal_files(name, changes, count, payload_bytes // self.ranks // count)

    def equal_files(self, name: str, changes: Changes, count: int, size_bytes: int) -> CasePlan:
        """Plan so many plain files of one size for each rank."""
        workload = Synthetic("files", "", (FileGroup("file", count, max(size_bytes, 1), "uint8"),))
        return self._plan(name, {**changes, **PLAIN, **_OWN_FILES}, workload)

    def _plan(self, name: str, changes: Changes, workload: Workload) -> CasePlan:
        # The default part size follows the payload, and must not change with the experiment's.
        pinned = {"ranks": self.ranks, "part_size_bytes": self.start.config.part_size_bytes}
        return self._planner.variant(name, pinned | dict(changes), workload, self._capacity)


def _shrunk(group: FileGroup, share: float) -> FileGroup:
    """Shrink a group by dropping files first, so that requests keep their size if they can."""
    count = max(math.ceil(group.count * share - 1e-9), 1)
    pages = max(round(group.count * group.size_bytes * share / count / PAGE_BYTES), 1)
    return FileGroup(group.name, count, min(pages * PAGE_BYTES, group.size_bytes), group.dtype)
