"""The engines, each of which turns tensors into files and back, with the options of each."""

import re
from collections.abc import Callable
from dataclasses import dataclass, fields
from functools import partial
from typing import Annotated, Any, Literal, NamedTuple

from ckptbench.errors import UsageError
from ckptbench.options.option import Option
from ckptbench.options.values import FLAG, choice, whole
from ckptbench.specs.strategies import (
    ASYNC,
    ASYNC_OVERLAP,
    ASYNC_PROCESS,
    STRATEGIES,
    SYNC,
    StrategySpec,
)

Held = Literal["nothing", "tensor", "file"]

_EngineOption = partial(Option, group="Engines")


@dataclass(frozen=True, kw_only=True)
class EngineOptions:
    """An engine's own options, which `Config` has as a base. Their names start with its own."""


@dataclass(frozen=True)
class Releases:
    """The releases of a framework's package that an engine has been tested with."""

    package: str
    tested: dict[str, tuple[str, str] | None]
    """By `major.minor`: the package that its background saves need, with the least version."""

    def check(self, version: str) -> str:
        """Return a version's `major.minor`, or refuse it."""
        release = ".".join(re.findall(r"\d+", version)[:2])
        if release not in self.tested:
            raise UsageError(
                f"{self.package} {version} is installed, and ckptbench is tested only with "
                f"{' and '.join(self.tested)}; install one of those, or give your own calls as "
                "--engine FILE.py"
            )
        return release


class Knob(NamedTuple):
    """An option that `diagnose` may turn. None of its values costs durability."""

    field: str
    spellings: dict[Any, str]
    """The values to try, each as the framework spells it."""


@dataclass(frozen=True)
class EngineSpec:
    name: str
    entry: str
    """Its class, as `module:name`."""
    options: type[EngineOptions] = EngineOptions
    knobs: tuple[Knob, ...] = ()
    stream_entry: str | None = None
    """Its class under `--stream`, if it can work with no state."""
    extra: tuple[str, str] | None = None
    """The module that it needs, and the extra of ours that installs that module."""
    releases: Releases | None = None
    least_torch: str | None = None
    """The oldest torch that it works with, where that is newer than the package's floor."""
    safe_imports: tuple[str, ...] = ()
    """If importing it starts CUDA, the modules that the agent imports in its place."""

    strategies: tuple[StrategySpec, ...] = tuple(STRATEGIES.values())
    own_strategies: tuple[StrategySpec, ...] = ()
    """Those that its framework carries out with machinery of its own."""
    reshards: bool = False
    """Other ranks than those that saved a checkpoint can load it."""
    is_collective: bool = False
    """Its ranks work together through torch.distributed, on one folder that all of them see."""
    wants_nccl: bool = False

    is_ceiling: bool = False
    """It moves whole files between one block of memory and storage, with direct I/O. So it shows
    what the storage can do. Any other engine gets separate tensors, and uses the page cache."""
    owns_io: bool = False
    """It opens its files itself, so we can neither time, slow down nor drop its requests."""
    is_opaque: bool = False
    """Nothing is known of its files, or of which rank writes and reads which."""
    needs_file_system: bool = False
    always_syncs: bool = False
    files_per_rank: Callable[[Any], int] | None = None
    """Given its options, the most files that a rank writes. By default it writes the plan's."""
    on_object_stores: tuple[tuple[str, Any], ...] = ()
    """The values that some of its options must take where it has no file system to work on."""

    copies_replicas: bool = False
    """Its snapshot also holds the replicated tensors that other ranks write."""
    holds: Held = "nothing"
    """The most that it keeps in host memory at once, beside the state and a snapshot."""
    gathers_from_gpu: bool = False
    """It copies all that it writes from the GPU to the host, and keeps that until its save ends."""
    worker_uses_gpu: bool = False
    """Its own writer process reads the GPU's tensors, where others get them in `/dev/shm`."""
    helper_processes: int = 0
    """Those that it spawns for each rank, whatever the strategy."""
    fakes_cuda_on_cpu: bool = False


@dataclass(frozen=True, kw_only=True)
class DcpOptions(EngineOptions):
    dcp_threads: Annotated[
        int,
        _EngineOption(
            whole(1, 256), "DCP's writer threads and files a rank. Default: 1.", sweep=True
        ),
    ] = 1
    dcp_plan_cache: Annotated[
        bool, _EngineOption(FLAG, "Let DCP reuse its plan. Default: on.", negatable=True)
    ] = True
    dcp_stager: Annotated[
        str,
        _EngineOption(
            choice("reused", "fresh"),
            "DCP's snapshot memory: reused (default) or fresh.",
            sweep=True,
        ),
    ] = "reused"


@dataclass(frozen=True, kw_only=True)
class SafetensorsOptions(EngineOptions):
    safetensors_load: Annotated[
        str,
        _EngineOption(
            choice("mmap", "read"),
            "How safetensors loads a file: mmap (default) or read.",
            sweep=True,
            of_reader=True,
        ),
    ] = "mmap"


DISTRIBUTED_TORCH = "2.11"
"""The oldest torch whose DTensors and DCP our code fits."""
MEGATRON_WRITERS = 2
MEGATRON_RELEASES = Releases(
    "megatron-core", {"0.16": None, "0.21": ("nvidia-resiliency-ext", "0.7.1")}
)

_PACKAGE = "ckptbench.rank.engines"
NATIVE = EngineSpec(
    "native",
    f"{_PACKAGE}.native:NativeEngine",
    stream_entry=f"{_PACKAGE}.streamed:StreamedEngine",
    reshards=True,
    is_ceiling=True,
)
_BUILT_IN = (
    NATIVE,
    EngineSpec("torch", f"{_PACKAGE}.torchsave:TorchEngine", holds="file"),
    EngineSpec(
        "dcp",
        f"{_PACKAGE}.dcp.engine:DcpEngine",
        DcpOptions,
        knobs=(
            Knob("dcp_threads", {n: f"DCP's writer: thread_count={n}" for n in (1, 2, 4, 8)}),
            Knob("dcp_plan_cache", {True: "DefaultSavePlanner(enable_plan_caching=True)"}),
            Knob("dcp_stager", {"reused": "async_save(async_stager=...), with one stager kept"}),
        ),
        least_torch=DISTRIBUTED_TORCH,
        own_strategies=(ASYNC, ASYNC_PROCESS, ASYNC_OVERLAP),
        reshards=True,
        is_collective=True,
        files_per_rank=lambda options: options.dcp_threads,
        copies_replicas=True,
        holds="tensor",
        gathers_from_gpu=True,
    ),
    EngineSpec(
        "megatron",
        f"{_PACKAGE}.megatron.engine:MegatronEngine",
        extra=("megatron", "megatron"),
        releases=MEGATRON_RELEASES,
        least_torch=DISTRIBUTED_TORCH,
        safe_imports=(f"{_PACKAGE}.dcp.sharded", "torch._dynamo"),
        strategies=(SYNC, ASYNC, ASYNC_PROCESS),
        own_strategies=(ASYNC, ASYNC_PROCESS),
        reshards=True,
        is_collective=True,
        wants_nccl=True,
        owns_io=True,
        needs_file_system=True,
        always_syncs=True,
        files_per_rank=lambda _: MEGATRON_WRITERS,
        holds="tensor",
        gathers_from_gpu=True,
        worker_uses_gpu=True,
        helper_processes=1,
        fakes_cuda_on_cpu=True,
    ),
    EngineSpec(
        "safetensors",
        f"{_PACKAGE}.safetensors:SafetensorsEngine",
        SafetensorsOptions,
        knobs=(
            Knob(
                "safetensors_load",
                {
                    "mmap": 'load_file(..., backend="mmap")',
                    "read": 'load_file(..., backend="pread")',
                },
            ),
        ),
        extra=("safetensors", "safetensors"),
        owns_io=True,
        on_object_stores=(("safetensors_load", "read"),),
        holds="file",
    ),
)
ENGINES = {engine.name: engine for engine in _BUILT_IN}

USERS_ENGINE = EngineSpec(
    "a user's own",
    f"{_PACKAGE}.users:UsersEngine",
    own_strategies=(ASYNC,),  # If its `save` returns a future, which a trial save shows.
    reshards=True,  # If it asks for DTensors, which only the ranks can see.
    is_collective=True,
    wants_nccl=True,
    owns_io=True,
    is_opaque=True,
    copies_replicas=True,
    holds="tensor",
    gathers_from_gpu=True,
)

ENGINE_OF_OPTION = {field.name: engine for engine in _BUILT_IN for field in fields(engine.options)}


def engine_spec(name: str) -> EngineSpec:
    """Look an engine up. Any name that is not built in is a user's own."""
    return ENGINES.get(name, USERS_ENGINE)
