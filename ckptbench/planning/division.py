"""Divide a workload among the ranks as a case's library would."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import replace

from msgspec import structs

from ckptbench.errors import UsageError
from ckptbench.options.option import option_name
from ckptbench.planning.config import Config
from ckptbench.workloads.kinds import AnyWork, FileSizes, Model, Workload
from ckptbench.workloads.model import ModelWork
from ckptbench.workloads.shape import DIVIDING_FIELDS
from ckptbench.workloads.shards import Shard
from ckptbench.workloads.stackwork import OF_THE_OPTIMIZER, StackFile, StackWork
from ckptbench.workloads.tensors import Named, arrange

_ZERO_STATES = ("master", "exp_avg", "exp_avg_sq")


def divided_work(workload: Workload, config: Config) -> AnyWork:
    if config.whole_job:
        return workload.shared_out(config)
    work, engine = workload.resolve(config), config.engine_spec
    if engine.division == "as planned":
        return _as_planned(work, config)
    for field in DIVIDING_FIELDS:
        is_its_own = field == "layout" and (config.layout, engine.division) == (
            "rank0",
            "one writer",
        )
        if getattr(config, field) not in (None, 1) and not is_its_own:
            raise UsageError(
                f"the {config.engine} engine divides a model by itself, and takes no "
                f"--{option_name(field)}; --engine dcp does"
            )
    if engine.division == "one writer":
        files = [StackFile("state", _tensors_of_all_ranks(workload, work, config), 0)]
    else:
        files = _under_zero(workload, work, config)
    return StackWork(
        ranks=work.ranks, world=work.world_size, files=tuple(files), is_replicated=True
    )


def _as_planned(work: AnyWork, config: Config) -> AnyWork:
    """The ceiling moves each of a job's files once. A framework's replicas each load them."""
    if not isinstance(work, StackWork) or config.engine_spec.is_ceiling:
        return work
    if not config.engine_spec.reshards:
        return structs.replace(work, is_replicated=True)
    if not work.has_one_writer:
        return work
    shards = (shard for file in work.files for shard in file.tensors)
    tensors = arrange([Named(each.name, each.dtype, each.shape, trained=False) for each in shards])
    return Model("", "", tensors, "none").resolve(replace(config, scale=None))


def _tensors_of_all_ranks(workload: Workload, work: AnyWork, config: Config) -> tuple[Shard, ...]:
    if isinstance(work, ModelWork):
        work = work.divided_as(replace(config, ranks=1))
    elif isinstance(workload, FileSizes) and workload.file_names:
        return tuple(tensor for file in _named_files(workload, config) for tensor in file.tensors)
    files = (file for rank in range(work.ranks) for file in work.written_by(rank))
    return _whole(shard for file in files for shard in file.shards)


def _under_zero(workload: Workload, work: AnyWork, config: Config) -> list[StackFile]:
    if isinstance(work, ModelWork):
        whole = _tensors_of_all_ranks(workload, work, config)
        weights = tuple(each for each in whole if not each.name.startswith(OF_THE_OPTIMIZER))
        files = [StackFile("model", weights, 0)]
        if len(weights) < len(whole):
            share = (math.ceil((work.parameters() or 0) / work.world_size),)
            states = (Shard.whole(OF_THE_OPTIMIZER + n, "float32", share) for n in _ZERO_STATES)
            files.append(StackFile("optimizer", tuple(states), None))
        return files
    if isinstance(work, StackWork):
        return [part for file in work.files for part in _as_zero_writes(file)]
    if isinstance(workload, FileSizes) and workload.file_names:
        return [part for file in _named_files(workload, config) for part in _as_zero_writes(file)]
    own = (_whole(s for f in work.written_by(rank) for s in f.shards) for rank in range(work.ranks))
    return [
        StackFile("state", _of_the_optimizer(tensors), rank) for rank, tensors in enumerate(own)
    ]


def _as_zero_writes(file: StackFile) -> Iterator[StackFile]:
    """Only rank 0 writes the module, and only an optimizer's tensors can be a rank's own."""
    is_model = not any(tensor.name.startswith(OF_THE_OPTIMIZER) for tensor in file.tensors)
    if file.writer == 0 and is_model:
        yield file
    else:
        yield structs.replace(file, tensors=_of_the_optimizer(file.tensors))


def _named_files(workload: FileSizes, config: Config) -> Iterator[StackFile]:
    writers = workload.writers or (0,) * len(workload.sizes)
    described = zip(workload.file_names, workload.sizes, writers, strict=True)
    for number, (name, size_bytes, writer) in enumerate(described):
        owner = OF_THE_OPTIMIZER if "optim" in name.lower() else ""
        shape = (math.ceil(size_bytes * (config.scale or 1)),)
        tensor = Shard.whole(f"{owner}file-{number}", "uint8", shape)
        yield StackFile(f"file-{number}", (tensor,), writer % config.ranks)


def _whole(shards: Iterable[Shard]) -> tuple[Shard, ...]:
    """Take each shard as a tensor of its own."""
    return tuple(
        each if each.size == each.shape else Shard.whole(f"{each.name}@{n}", each.dtype, each.size)
        for n, each in enumerate(shards)
    )


def _of_the_optimizer(tensors: Iterable[Shard]) -> tuple[Shard, ...]:
    return tuple(
        structs.replace(each, name=OF_THE_OPTIMIZER + each.name.removeprefix(OF_THE_OPTIMIZER))
        for each in tensors
    )
