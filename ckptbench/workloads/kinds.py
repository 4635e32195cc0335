"""Each kind of workload: the options that it takes, and its work for a case."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar

from ckptbench.errors import UsageError
from ckptbench.workloads.filesizes import FileSizesWork
from ckptbench.workloads.mlperf import MlperfWork
from ckptbench.workloads.model import ModelWork
from ckptbench.workloads.parallel import Parallelism, degrees
from ckptbench.workloads.shape import MODEL_FIELDS, Shape
from ckptbench.workloads.synthetic import FileGroup, SyntheticWork, resize
from ckptbench.workloads.tensors import Tensor, resized

AnyWork = SyntheticWork | ModelWork | MlperfWork | FileSizesWork


@dataclass(frozen=True)
class Workload(ABC):
    name: str
    description: str

    fields: ClassVar[tuple[str, ...]]
    """Those of `SHAPING_FIELDS` that apply to it."""

    @abstractmethod
    def resolve(self, shape: Shape) -> AnyWork: ...

    def default_ranks(self, shape: Shape) -> int:
        """Pick the number of ranks. `shape.ranks` is what the hosts suggest."""
        return shape.ranks


@dataclass(frozen=True)
class Synthetic(Workload):
    groups: tuple[FileGroup, ...]

    fields = ("size_per_rank_bytes",)

    def resolve(self, shape: Shape) -> AnyWork:
        size_bytes = shape.size_per_rank_bytes
        groups = resize(self.groups, size_bytes) if size_bytes else self.groups
        return SyntheticWork(ranks=shape.ranks, groups=groups)


@dataclass(frozen=True)
class Model(Workload):
    tensors: tuple[Tensor, ...]
    optimizer: str = "adam"

    fields = MODEL_FIELDS

    def resolve(self, shape: Shape) -> AnyWork:
        optimizer = shape.optimizer or self.optimizer
        if optimizer != "none" and not any(tensor.trained for tensor in self.tensors):
            raise UsageError(f"--optimizer {optimizer}: none of its tensors is a known parameter")
        return ModelWork(
            ranks=shape.ranks,
            tensors=resized(self.tensors, shape.scale or 1, shape.dtype),
            optimizer=optimizer,
            plan=Parallelism.of(shape, _world(shape, shape.ranks)),
        )

    def default_ranks(self, shape: Shape) -> int:
        if shape.world_size:
            return min(shape.ranks, shape.world_size)
        multiple = math.prod(degrees(shape).values())
        return max(shape.ranks // multiple, 1) * multiple


@dataclass(frozen=True)
class Mlperf(Workload):
    work: MlperfWork

    fields = ("scale", "world_size")

    def resolve(self, shape: Shape) -> AnyWork:
        world = _world(shape, max(shape.ranks, self.work.ranks))
        return self.work.played_by(shape.ranks, world, shape.scale or 1.0)

    def default_ranks(self, shape: Shape) -> int:
        return shape.world_size or self.work.ranks


@dataclass(frozen=True)
class FileSizes(Workload):
    sizes: tuple[int, ...]

    fields = ("scale",)

    def resolve(self, shape: Shape) -> AnyWork:
        sizes = (math.ceil(size * shape.scale) if shape.scale else size for size in self.sizes)
        return FileSizesWork(ranks=shape.ranks, sizes=tuple(sorted(sizes, reverse=True)))


def _world(shape: Shape, default: int) -> int:
    if shape.world_size and shape.world_size < shape.ranks:
        raise UsageError(f"--world-size {shape.world_size} is less than --ranks {shape.ranks}")
    return shape.world_size or default
