"""Each kind of workload: the options that it takes, and its work for a case."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar

from msgspec import structs

from ckptbench.errors import UsageError
from ckptbench.planning.config import DIVIDING_FIELDS, Config
from ckptbench.planning.workloads.filesizes import FileSizesWork
from ckptbench.planning.workloads.mlperf import MlperfWork
from ckptbench.planning.workloads.model import ModelWork
from ckptbench.planning.workloads.parallel import Parallelism, degrees
from ckptbench.planning.workloads.synthetic import FileGroup, SyntheticWork, resize
from ckptbench.planning.workloads.tensors import Tensor, resized

AnyWork = SyntheticWork | ModelWork | MlperfWork | FileSizesWork

_MODEL_FIELDS = (*DIVIDING_FIELDS, "optimizer", "dtype", "scale", "world_size")
SHAPING_FIELDS = ("size_per_rank_bytes", *_MODEL_FIELDS)


@dataclass(frozen=True)
class Workload(ABC):
    name: str
    description: str

    fields: ClassVar[tuple[str, ...]]
    """Those of `SHAPING_FIELDS` that apply to it."""

    @abstractmethod
    def resolve(self, config: Config) -> AnyWork: ...

    def default_ranks(self, config: Config) -> int:
        """`config.ranks` is what the hosts suggest."""
        return config.ranks


@dataclass(frozen=True)
class Synthetic(Workload):
    groups: tuple[FileGroup, ...]

    fields = ("size_per_rank_bytes",)

    def resolve(self, config: Config) -> AnyWork:
        size_bytes = config.size_per_rank_bytes
        groups = resize(self.groups, size_bytes) if size_bytes else self.groups
        return SyntheticWork(ranks=config.ranks, groups=groups)


@dataclass(frozen=True)
class Model(Workload):
    tensors: tuple[Tensor, ...]
    optimizer: str = "adam"

    fields = _MODEL_FIELDS

    def resolve(self, config: Config) -> AnyWork:
        optimizer = config.optimizer or self.optimizer
        if optimizer != "none" and not any(tensor.trained for tensor in self.tensors):
            raise UsageError(f"--optimizer {optimizer}: none of its tensors is a known parameter")
        return ModelWork(
            ranks=config.ranks,
            tensors=resized(self.tensors, config.scale or 1, config.dtype),
            optimizer=optimizer,
            plan=Parallelism.of(config, _world(config, config.ranks)),
        )

    def default_ranks(self, config: Config) -> int:
        if config.world_size:
            return min(config.ranks, config.world_size)
        multiple = math.prod(degrees(config).values())
        return max(config.ranks // multiple, 1) * multiple


@dataclass(frozen=True)
class Mlperf(Workload):
    work: MlperfWork

    fields = ("scale", "world_size")

    def resolve(self, config: Config) -> AnyWork:
        world = _world(config, max(config.ranks, self.work.ranks))
        return self.work.played_by(config.ranks, world, config.scale or 1.0)

    def default_ranks(self, config: Config) -> int:
        return config.world_size or self.work.ranks


@dataclass(frozen=True)
class FileSizes(Workload):
    sizes: tuple[int, ...]

    fields = ("scale",)

    def resolve(self, config: Config) -> AnyWork:
        sizes = (math.ceil(size * config.scale) if config.scale else size for size in self.sizes)
        return FileSizesWork(ranks=config.ranks, sizes=tuple(sorted(sizes, reverse=True)))


def described(config: Config, work: AnyWork) -> Config:
    """With the settings that the work really has, so that a result states them."""
    if isinstance(work, ModelWork):
        plan = {field: getattr(work.plan, field) for field in DIVIDING_FIELDS}
        config = structs.replace(config, optimizer=work.optimizer, **plan)
    return structs.replace(config, world_size=work.world_size if work.is_subset else None)


def _world(config: Config, default: int) -> int:
    if config.world_size and config.world_size < config.ranks:
        raise UsageError(f"--world-size {config.world_size} is less than --ranks {config.ranks}")
    return config.world_size or default
