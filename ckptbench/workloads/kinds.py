"""Each kind of workload: the options that it takes, and its work for a case."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import ClassVar, NamedTuple

from ckptbench.errors import UsageError
from ckptbench.units import format_size
from ckptbench.workloads.filesizes import FileSizesWork
from ckptbench.workloads.mlperf import MlperfWork
from ckptbench.workloads.model import ModelWork
from ckptbench.workloads.parallel import Parallelism, degrees
from ckptbench.workloads.shape import MODEL_FIELDS, Shape
from ckptbench.workloads.shards import Shard
from ckptbench.workloads.sharedout import JobWork, SharedOutWork
from ckptbench.workloads.stackwork import StackFile, StackWork
from ckptbench.workloads.synthetic import FileGroup, SyntheticWork, resize
from ckptbench.workloads.tensors import Tensor, resized, scaled_shape

AnyWork = JobWork | SharedOutWork


class Origin(NamedTuple):
    """How something that a user already had was read."""

    read_as: str
    disk_bytes: int | None = None


class Habits(NamedTuple):
    """How the job that wrote a workload saves."""

    engine: str
    settings: tuple[tuple[str, str | float | bool], ...] = ()
    """The settings of a case that saves as it does, by field."""
    between_s: float | None = None
    """Its training time from one checkpoint to the next."""
    note: str = ""
    """What stands in for a stack that has no engine."""
    stack: str = ""
    """The one that the job itself calls. Only a recording tells that, and what follows."""
    traits: tuple[str, ...] = ()
    versions: tuple[tuple[str, str], ...] = ()
    base_bytes: int = 0
    """The base model that each rank reads in a restart, if that takes a notable part of it."""
    findings: tuple[tuple[str, str], ...] = ()
    """The code and the message of each of its recording's warnings."""


@dataclass(frozen=True)
class Workload(ABC):
    name: str
    description: str
    origin: Origin | None = field(default=None, kw_only=True)
    habits: Habits | None = field(default=None, kw_only=True)

    fields: ClassVar[tuple[str, ...]]
    """Those of `SHAPING_FIELDS` that apply to it."""

    @abstractmethod
    def resolve(self, shape: Shape) -> AnyWork: ...

    def shared_out(self, shape: Shape) -> SharedOutWork:
        """Resolve it for all ranks of the job, whose files `shape.ranks` processes then share."""
        world = _world(shape, max(shape.ranks, self.default_ranks(shape)))
        whole = self.resolve(replace(shape, ranks=world, world_size=None))
        return SharedOutWork.of(whole, shape.ranks)

    def default_ranks(self, shape: Shape) -> int:
        """Pick the number of ranks. `shape.ranks` is what the hosts suggest."""
        return shape.ranks

    def reading(self, typed: str, work: AnyWork) -> str | None:
        """Say in one line how it was read, what was assumed, and how the bytes compare."""
        if not self.origin:
            return None
        (read_as, disk_bytes), planned_bytes = self.origin, work.payload_bytes()
        size = f"each save will write {format_size(planned_bytes)}"
        if disk_bytes:
            size += f", {planned_bytes / disk_bytes:.2f}× the {format_size(disk_bytes)} on disk"
        return f"{Path(typed).name or self.name} was read as {read_as}; {self._assumed(work)}{size}"

    def _assumed(self, work: AnyWork) -> str:
        return ""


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
    usual_ranks: int | None = None
    """How many ranks wrote it."""
    assumed_dtype: str | None = None
    """The type of its weights, where nothing gave one."""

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
        return max((self.usual_ranks or shape.ranks) // multiple, 1) * multiple

    def _assumed(self, work: AnyWork) -> str:
        job = work.job
        assert isinstance(job, ModelWork)
        dtype = ""
        if any(each.trained and each.dtype == self.assumed_dtype for each in job.tensors):
            dtype = (
                f"it names no type, so {self.assumed_dtype} is assumed (--dtype gives another); "
            )
        if job.optimizer == "adam":
            return f"{dtype}Adam's state is assumed (--optimizer none leaves it out); "
        return f"{dtype}no optimizer state is added; "


@dataclass(frozen=True)
class Mlperf(Workload):
    work: MlperfWork
    usual_ranks: int | None = None
    """The job's size, where the work leaves the data-parallel ranks open."""

    fields = ("scale", "world_size")

    def resolve(self, shape: Shape) -> AnyWork:
        world = _world(shape, max(shape.ranks, self.work.ranks))
        return self.work.played_by(shape.ranks, world, shape.scale or 1.0)

    def default_ranks(self, shape: Shape) -> int:
        return shape.world_size or self.usual_ranks or self.work.ranks


@dataclass(frozen=True)
class FileSizes(Workload):
    sizes: tuple[int, ...]
    writers: tuple[int, ...] = ()
    """The rank that wrote each file, where that is known. Otherwise they are spread evenly."""
    file_names: tuple[str, ...] = ()

    fields = ("scale",)

    def resolve(self, shape: Shape) -> AnyWork:
        sizes = [math.ceil(size * shape.scale) if shape.scale else size for size in self.sizes]
        order = sorted(range(len(sizes)), key=lambda index: -sizes[index])
        return FileSizesWork(
            ranks=shape.ranks,
            sizes=tuple(sizes[index] for index in order),
            writers=tuple(self.writers[index] % shape.ranks for index in order if self.writers),
        )

    def default_ranks(self, shape: Shape) -> int:
        return max(self.writers) + 1 if any(self.writers) else shape.ranks

    def _assumed(self, work: AnyWork) -> str:
        if not self.writers and len(self.sizes) > 1:
            return "they are assumed to be spread evenly over the ranks; "
        wrote = max(self.writers, default=-1) + 1
        if wrote > work.ranks:
            return f"its {wrote:,} ranks are folded onto {work.ranks:,}; "
        return ""


@dataclass(frozen=True)
class RecordedFiles(Workload):
    """The files of a recorded job, with their tensors."""

    files: tuple[StackFile, ...]
    recorded_ranks: int

    fields = ("scale", "world_size")

    def resolve(self, shape: Shape) -> AnyWork:
        """A job of another size shares out the same bytes."""
        world, files = _world(shape, shape.ranks), []
        for file in self.files:
            scale = (shape.scale or 1) * (self.recorded_ranks / world if file.writer is None else 1)
            tensors = tuple(
                Shard.whole(each.name, each.dtype, scaled_shape(each.shape, scale))
                for each in file.tensors
            )
            files.append(StackFile(file.name, tensors, file.writer and file.writer % world))
        return StackWork(ranks=shape.ranks, world=world, files=tuple(files))

    def default_ranks(self, shape: Shape) -> int:
        return min(shape.ranks, shape.world_size) if shape.world_size else self.recorded_ranks


def _world(shape: Shape, default: int) -> int:
    if shape.world_size and shape.world_size < shape.ranks:
        raise UsageError(f"--world-size {shape.world_size} is less than --ranks {shape.ranks}")
    return shape.world_size or default
