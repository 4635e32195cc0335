"""The ranks that load the same files, and how they spare the storage: `prefetch` and `share`."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from ckptbench import host
from ckptbench.errors import DataError, MissingError
from ckptbench.rank.engines.base import StepFolder
from ckptbench.rank.engines.statedicts import StateDict
from ckptbench.rank.engines.torchgroup import among_peers, begin_passing
from ckptbench.transfer.cachefill import Span, prefetch


class SharedRead:
    """Each rank reads its own part, and broadcasts it to the others."""

    def __init__(self) -> None:
        self._damage: Exception | None = None
        self._waits: list[Callable[[], None]] = []

    def read(self, own_part: Callable[[], None]) -> None:
        """Damage is raised only at the end, since the other ranks wait for this one's part."""
        try:
            own_part()
        except (DataError, MissingError) as error:
            self._damage = self._damage or error

    def pass_on(self, by_reader: Mapping[int, torch.Tensor], group: Any = None) -> None:
        self._waits.append(begin_passing(by_reader, group))

    def wait(self, *, but_for: int = 0) -> None:
        """Wait for the broadcasts, except for some of the newest."""
        while len(self._waits) > but_for:
            self._waits.pop(0)()

    def finish(self) -> None:
        self.wait()
        if self._damage:
            raise self._damage


class ReaderGroups:
    """All ranks must make one at the same time."""

    def __init__(self, names: Sequence[str], *, with_groups: bool) -> None:
        self._rank, self._names = dist.get_rank(), sorted(names)
        told: list[Any] = [None] * dist.get_world_size()
        with among_peers():
            dist.all_gather_object(told, (host.boot_id(), self._names))
        self._neighbours = {rank for rank, (at, _) in enumerate(told) if at == host.boot_id()}
        self._readers: dict[str, tuple[int, ...]] = {}
        for rank, (_, own) in enumerate(told):
            for name in own:
                self._readers[name] = (*self._readers.get(name, ()), rank)
        several = sorted({ranks for ranks in self._readers.values() if len(ranks) > 1})
        self._groups = {}
        if with_groups:
            self._groups = {ranks: dist.new_group(ranks, backend="gloo") for ranks in several}

    def prefetch(self, folder: StepFolder) -> None:
        try:
            for name in self._names:
                here = [rank for rank in self._readers[name] if rank in self._neighbours]
                size_bytes = folder.store.backend.size(folder.key_of(name))
                span = Span(Path(folder.location, name), 0, size_bytes)
                prefetch(folder.store, [span], here.index(self._rank), len(here))
        finally:
            with among_peers():
                dist.all_reduce(torch.zeros(1))  # A barrier that needs no GPU.

    def share(self, tensors: Mapping[str, StateDict], read: Callable[[str], None]) -> None:
        """Have one of each file's readers fill its tensors by `read`, and pass them on."""
        numbers = {name: number for number, name in enumerate(sorted(self._readers))}
        owners = {
            name: self._readers[name][numbers[name] % len(self._readers[name])]
            for name in self._names
        }
        shared = SharedRead()
        for name in (name for name, rank in owners.items() if rank == self._rank):
            shared.read(partial(read, name))
        for name in self._names:
            if group := self._groups.get(self._readers[name]):
                for tensor in (each for each in tensors[name].values() if each.numel()):
                    shared.pass_on({owners[name]: tensor.reshape(-1).view(torch.uint8)}, group)
        shared.finish()
