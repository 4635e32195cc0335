"""The engines, each of which turns tensors into files and back, with the options of each."""

import re
from collections.abc import Callable
from dataclasses import dataclass, fields
from functools import partial
from importlib.util import find_spec
from typing import Annotated, Any, Literal

from ckptbench.errors import UsageError
from ckptbench.options.option import Option
from ckptbench.options.values import FLAG, choice, whole
from ckptbench.specs.strategies import (
    ASYNC,
    ASYNC_OVERLAP,
    ASYNC_PROCESS,
    STAGED,
    STRATEGIES,
    SYNC,
    StrategySpec,
)
from ckptbench.specs.ways import WAYS

Held = Literal["nothing", "tensor", "file", "state"]
Division = Literal["as planned", "one writer", "zero"]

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


@dataclass(frozen=True)
class EngineSpec:
    name: str
    entry: str
    """Its class, as `module:name`."""
    options: type[EngineOptions] = EngineOptions
    title: str = ""
    """What its users call it."""
    stream_entry: str | None = None
    """Its class under `--stream`, if it can work with no state."""
    extra: tuple[str, str] | None = None
    """The modules that it needs, and the extra of ours that installs them."""
    stand_in: str | None = None
    """The engine that replays its jobs where its library is missing."""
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
    division: Division = "as planned"
    """Which rank holds and writes what, where its library decides that."""

    is_ceiling: bool = False
    """It moves whole files between one block of memory and storage, with direct I/O. So it shows
    what the storage can do. Any other engine gets separate tensors, and uses the page cache."""
    owns_io: bool = False
    """It opens its files itself, so we can neither time, slow down nor drop its requests."""
    is_opaque: bool = False
    """Nothing is known of its files, or of which rank writes and reads which."""
    reads_users_files: bool = False
    """`restore` loads a user's files with its own reader, which maps none of them."""
    needs_file_system: bool = False
    uses_fsspec: bool = False
    """Its users reach a URL through fsspec."""
    syncs: bool = False
    """Its own save returns only when the files are durable."""
    always_syncs: bool = False
    files_per_rank: Callable[[Any], int] | None = None
    """Given its options, the most files that a rank writes. By default it writes the plan's."""
    on_object_stores: tuple[tuple[str, tuple[Any, ...]], ...] = ()
    """The values that an option can take with no file system. The first replaces any other."""

    copies_replicas: bool = False
    """Its snapshot also holds the replicated tensors that other ranks write."""
    holds: Held = "nothing"
    """The most that it keeps in host memory at once, beside the state and a snapshot."""
    shares_by_copying: Callable[[Any], bool] = lambda _: False
    """Given its options, whether it copies each new snapshot again to hand it to its process."""
    snapshots_on_gpu: Callable[[Any], bool] = lambda _: False
    """Given its options, whether its own snapshot is a second copy of the state on the GPU."""
    gathers_from_gpu: bool = False
    """It copies all that it writes from the GPU to the host, and keeps that until its save ends."""
    worker_uses_gpu: bool = False
    """Its own writer process reads the GPU's tensors, where others get them in `/dev/shm`."""
    helper_processes: int = 0
    """Those that it spawns for each rank, whatever the strategy."""
    fakes_cuda_on_cpu: bool = False
    imports_cleanly_on_cpu: bool = False
    """With no GPU in use, the agent may import it in spite of `safe_imports`."""

    @property
    def has_load_methods(self) -> bool:
        return issubclass(self.options, SafetensorsOptions)

    @property
    def is_installed(self) -> bool:
        return not self.extra or all(map(find_spec, self.extra[0].split()))


@dataclass(frozen=True, kw_only=True)
class DcpOptions(EngineOptions):
    dcp_threads: Annotated[
        int,
        _EngineOption(
            whole(1, 256),
            "The number of DCP writer threads, and so of files, for each rank. Default: 1.",
            sweep=True,
        ),
    ] = 1
    dcp_plan_cache: Annotated[
        bool,
        _EngineOption(
            FLAG, "Let DCP reuse its plan. Default: off.", negatable=True, effect="defines"
        ),
    ] = False
    dcp_stager: Annotated[
        str,
        _EngineOption(
            choice("fresh", "reused"),
            "DCP's snapshot memory: fresh (default) or reused.",
            sweep=True,
            effect="defines",
        ),
    ] = "fresh"


@dataclass(frozen=True, kw_only=True)
class LightningOptions(EngineOptions):
    save_last: Annotated[
        bool,
        _EngineOption(FLAG, "Let Lightning also write last.ckpt.", negatable=True),
    ] = False
    lightning_snapshot: Annotated[
        str,
        _EngineOption(
            choice("device", "host"),
            "Where Lightning's background save copies the state: device (default) or host.",
            effect="defines",
        ),
    ] = "device"


@dataclass(frozen=True, kw_only=True)
class SafetensorsOptions(EngineOptions):
    safetensors_load: Annotated[
        str,
        _EngineOption(
            choice(*WAYS),
            "The load method: mmap (default), read, prefetch or share.",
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
    syncs=True,
)
_STACK_IMPORTS = (f"{_PACKAGE}.stacks.holders", "torch._dynamo")
_BUILT_IN = (
    NATIVE,
    EngineSpec(
        "torch",
        f"{_PACKAGE}.torchsave:TorchEngine",
        title="torch.save",
        uses_fsspec=True,
        holds="file",
    ),
    EngineSpec(
        "dcp",
        f"{_PACKAGE}.dcp.engine:DcpEngine",
        DcpOptions,
        title="DCP",
        uses_fsspec=True,
        syncs=True,
        reads_users_files=True,
        least_torch=DISTRIBUTED_TORCH,
        own_strategies=(ASYNC, ASYNC_PROCESS, ASYNC_OVERLAP),
        reshards=True,
        is_collective=True,
        files_per_rank=lambda options: options.dcp_threads,
        shares_by_copying=lambda options: options.dcp_stager == "fresh",
        copies_replicas=True,
        holds="tensor",
        gathers_from_gpu=True,
    ),
    EngineSpec(
        "megatron",
        f"{_PACKAGE}.megatron.engine:MegatronEngine",
        title="Megatron",
        syncs=True,
        extra=("megatron", "megatron"),
        stand_in="dcp",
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
        uses_fsspec=True,
        extra=("safetensors", "safetensors"),
        stand_in="torch",
        owns_io=True,
        on_object_stores=(("safetensors_load", ("read", "share")),),
        holds="file",
    ),
    EngineSpec(
        "trainer",
        f"{_PACKAGE}.stacks.trainer:TrainerEngine",
        title="Trainer",
        extra=("transformers accelerate", "trainer"),
        stand_in="torch",
        safe_imports=_STACK_IMPORTS,
        imports_cleanly_on_cpu=True,
        strategies=(SYNC, STAGED),
        is_collective=True,
        division="one writer",
        owns_io=True,
        is_opaque=True,
        needs_file_system=True,
        holds="state",
    ),
    EngineSpec(
        "lightning",
        f"{_PACKAGE}.stacks.lightning:LightningEngine",
        LightningOptions,
        title="Lightning",
        extra=("lightning", "lightning"),
        stand_in="torch",
        safe_imports=_STACK_IMPORTS,
        imports_cleanly_on_cpu=True,
        strategies=(SYNC, ASYNC),
        own_strategies=(ASYNC,),
        snapshots_on_gpu=lambda options: options.lightning_snapshot == "device",
        is_collective=True,
        division="one writer",
        owns_io=True,
        is_opaque=True,
        uses_fsspec=True,
        holds="state",
    ),
    EngineSpec(
        "deepspeed",
        f"{_PACKAGE}.stacks.deepspeed:DeepSpeedEngine",
        title="DeepSpeed",
        extra=("deepspeed", "deepspeed"),
        stand_in="torch",
        safe_imports=_STACK_IMPORTS,
        strategies=(SYNC, STAGED),
        is_collective=True,
        wants_nccl=True,
        division="zero",
        owns_io=True,
        is_opaque=True,
        needs_file_system=True,
        holds="state",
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


def engine_title(name: str) -> str:
    return engine_spec(name).title or name


def is_option_of_another(field: str, engine: str) -> bool:
    return field in ENGINE_OF_OPTION and ENGINE_OF_OPTION[field].name != engine
