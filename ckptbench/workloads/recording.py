"""Read a recording as a workload: its stack, its tensors, its ranks and its pace."""

import math
import re
import statistics
from collections.abc import Iterator
from typing import Any

import msgspec
from msgspec import Struct

from ckptbench.errors import UsageError
from ckptbench.probe.stacks import STACKS, TORCH, WRITERS
from ckptbench.probe.stacks.declaration import Observed
from ckptbench.probe.stacks.plain import SAFETENSORS
from ckptbench.probe.traits import SHARDED
from ckptbench.units import MIB, counted
from ckptbench.workloads.dtypes import DTYPES
from ckptbench.workloads.kinds import Habits, Model, Origin, RecordedFiles, Workload
from ckptbench.workloads.shape import Shape
from ckptbench.workloads.shards import MAX_RANKS, Shard
from ckptbench.workloads.stackwork import OF_THE_OPTIMIZER, StackFile
from ckptbench.workloads.tensors import Named, arrange, scaled_shape

OF_THE_BASE = "#base"
"""After a recording's path, it names the base model that the job reads."""
_SLACK = 0.03
_LEAST_BASE_SHARE, _LEAST_BASE_S, _BASE_TENSOR_BYTES = 0.1, 1.0, 64 * MIB
_OPTIMIZERS = re.compile(r"optim|exp_avg", re.I)


# These are the parts of a result that a replay needs.
class _Content(Struct):
    file: str
    ranks: list[int]
    size_bytes: int
    tensors: list[tuple[str, str, tuple[int, ...], bool]]


class _Start(Struct):
    base_bytes: int = 0
    restart: dict[str, float] | None = None


class _Job(Struct):
    stacks: list[str]
    contents: list[_Content]
    between_s: float | None = None
    traits: dict[str, str] = {}
    starts: list[_Start] = []


class _Environment(Struct):
    versions: dict[str, str] = {}


class _RankSave(Struct):
    rank: int
    stored_bytes: int
    files: int | None = None


class _Save(Struct):
    stored_bytes: int
    ranks: list[_RankSave]
    recorded: dict[str, Any]


class _Config(Struct):
    ranks: int
    strategy: str


class _Warning(Struct):
    code: str
    message: str = ""


class _Case(Struct):
    config: _Config
    payload_bytes: int
    job: _Job
    saves: list[_Save]
    warnings: list[_Warning]


def is_result(document: Any) -> bool:
    return isinstance(document, dict) and {"schema_version", "cases"} <= document.keys()


def read_recording(document: dict[str, Any], name: str) -> Workload:
    if document.get("command") != "record":
        raise UsageError("it is a result, and no recording; `ckptbench record` makes one")
    try:
        [case] = msgspec.convert(document["cases"], list[_Case])
        environment = msgspec.convert(document.get("environment") or {}, _Environment)
    except ValueError as error:
        raise UsageError(f"it is damaged: {error}") from None
    if not case.saves or case.payload_bytes <= 0:
        raise UsageError("it holds no save to replay")
    sizes = [n for content in case.job.contents for tensor in content.tensors for n in tensor[2]]
    if not 0 < case.config.ranks <= MAX_RANKS or min(sizes, default=0) < 0:
        raise UsageError("it is damaged: its ranks or its shapes make no sense")
    habits = _habits(case, environment.versions)
    read_as = f"a recording of {counted(case.config.ranks, 'rank')}"
    origin = Origin(read_as, case.payload_bytes)
    if STACKS[habits.engine].is_sharded and case.job.contents:
        named = [Named(t.name, t.dtype, t.shape, trained=False) for t in _all_tensors(case)]
        tensors = arrange(named)
        return Model(name, "", tensors, "none", case.config.ranks, origin=origin, habits=habits)
    files = tuple(_files(case))
    return RecordedFiles(name, "", files, case.config.ranks, origin=origin, habits=habits)


def _habits(case: _Case, versions: dict[str, str]) -> Habits:
    stacks, codes = case.job.stacks, {warning.code for warning in case.warnings}
    traits = tuple(case.job.traits)
    writer = next((stack for stack in WRITERS if stack.name in stacks), TORCH)
    engine, files = writer.name, [rank.files or 0 for rank in case.saves[-1].ranks]
    settings: dict[str, str | float | bool] = {"strategy": case.config.strategy}
    settings |= writer.replay_settings(Observed(traits, files, "written-twice" in codes))
    tensors = [tensor for content in case.job.contents for tensor in content.tensors]
    if writer.is_sharded and not any(is_sharded for *_, is_sharded in tensors):
        settings["layout"] = "ddp"
    syncing_s = [save.recorded.get("phases", {}).get("syncing", 0) for save in case.saves]
    if not writer.is_sharded and statistics.median(syncing_s) and "engine-unsynced" not in codes:
        settings["sync_in_stall"] = True
    gathers = SHARDED in traits and len(list(filter(None, files))) == 1
    note = ""
    if gathers and "gather" not in settings:
        note = "the job gathers its sharded state for each save, which the replay leaves out"
    elif not stacks:
        note = "no known call made its saves, so torch.save stands in for them"
    elif stacks[0] in STACKS and engine not in (stacks[0], STACKS[stacks[0]].engine):
        own = STACKS[stacks[0]]
        note = f"{writer.title} stands in for {own.title}"
        if own.only_moves_files:
            note += ", and writes straight to the storage, with no upload"
    return Habits(
        engine,
        tuple(settings.items()),
        case.job.between_s,
        note,
        stack=stacks[0] if stacks else "",
        traits=traits,
        versions=tuple(versions.items()),
        base_bytes=max(
            (each.base_bytes for each in case.job.starts if _is_slowed(each)), default=0
        ),
        findings=tuple((warning.code, warning.message) for warning in case.warnings),
    )


def _is_slowed(start: _Start) -> bool:
    times = start.restart or {}
    return times.get("base_s", 0) > max(_LEAST_BASE_SHARE * times.get("total_s", 0), _LEAST_BASE_S)


def base_model_of(recording: Workload) -> Workload:
    """Give the other weights that a recorded job reads in a restart: one file, for every rank."""
    if not (recording.habits and (size_bytes := recording.habits.base_bytes)):
        raise UsageError("it is no recording of a restart that spends time on a base model")
    count = math.ceil(size_bytes / _BASE_TENSOR_BYTES)
    tensors = (Shard.whole(f"base-{n}", "uint8", (size_bytes // count,)) for n in range(count))
    ranks = recording.default_ranks(Shape(ranks=1))
    return RecordedFiles(
        recording.name + OF_THE_BASE,
        "",
        (StackFile("base", tuple(tensors), 0),),
        ranks,
        origin=Origin("the base model that the job reads in each restart", size_bytes),
        habits=Habits(SAFETENSORS.name, (("strategy", "sync"),)),
    )


def _all_tensors(case: _Case) -> list[Shard]:
    """Name them so that DCP seeks in its files as it does for the job.

    It saves in the order of the state, and loads in the sorted order of the outermost keys.
    """
    recorded = [tensor for content in case.job.contents for tensor in content.tensors]
    keys = sorted({name.partition(".")[0] for name, *_ in recorded})
    places = {key: place for place, key in enumerate(keys)}
    tensors = [
        Shard.whole(f"key{places[name.partition('.')[0]]:07}-{number:07}", dtype, shape)
        for number, (name, dtype, shape, _) in enumerate(recorded)
        if dtype in DTYPES
    ]
    return _filled_up(tensors, case.payload_bytes, "rest")


def _files(case: _Case) -> Iterator[StackFile]:
    listed_bytes: dict[int, int] = {}
    for number, content in enumerate(case.job.contents):
        name = f"file{number}"
        tensors = tuple(_filled_up(list(_tensors(content, name)), content.size_bytes, name))
        for rank in content.ranks:
            listed_bytes[rank] = listed_bytes.get(rank, 0) + content.size_bytes
        if len(content.ranks) == case.config.ranks and (
            len(content.ranks) > 1 or _is_zero(content)
        ):
            yield StackFile(name, tensors, None)
        elif len(content.ranks) == 1:
            yield StackFile(name, tensors, content.ranks[0])
        else:
            for rank in content.ranks:
                own = tuple(Shard.whole(f"{t.name}@{rank}", t.dtype, t.shape) for t in tensors)
                yield StackFile(f"{name}-{rank}", own, rank)
    if case.payload_bytes - sum(listed_bytes.values()) <= _SLACK * case.payload_bytes:
        return
    for part in case.saves[-1].ranks:
        if (rest_bytes := part.stored_bytes - listed_bytes.get(part.rank, 0)) > 0:
            name = f"rest-{part.rank}"
            yield StackFile(name, (Shard.whole(name, "uint8", (rest_bytes,)),), part.rank)


def _is_zero(content: _Content) -> bool:
    return "zero_pp_rank" in content.file


def _tensors(content: _Content, file: str) -> Iterator[Shard]:
    for number, (name, dtype, shape, _) in enumerate(content.tensors):
        owner = OF_THE_OPTIMIZER if _OPTIMIZERS.search(f"{content.file} {name}") else ""
        if dtype in DTYPES:  # `_filled_up` makes up for any other.
            yield Shard.whole(f"{owner}{file}-{number}", dtype, shape)


def _filled_up(tensors: list[Shard], size_bytes: int, name: str) -> list[Shard]:
    """Fit tensors to the size of their file, which may hold others, or hold shared ones once."""
    own_bytes = sum(tensor.size_bytes for tensor in tensors)
    if own_bytes > (1 + _SLACK) * size_bytes:
        scale = size_bytes / own_bytes
        return [Shard.whole(t.name, t.dtype, scaled_shape(t.shape, scale)) for t in tensors]
    if own_bytes < (1 - _SLACK) * size_bytes:
        owner = OF_THE_OPTIMIZER if tensors and tensors[0].name.startswith(OF_THE_OPTIMIZER) else ""
        rest = Shard.whole(f"{owner}{name}-rest", "uint8", (math.ceil(size_bytes - own_bytes),))
        return [*tensors, rest]
    return tensors
