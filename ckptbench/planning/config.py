"""Every setting of one case. The same struct drives the ranks and lands in the result."""

from functools import partial
from typing import TYPE_CHECKING, Annotated, TypeVar

from msgspec import defstruct, structs

from ckptbench.options.injection import INJECTION, Injection
from ckptbench.options.option import Option, options_of
from ckptbench.options.values import (
    DURATION,
    FLAG,
    PHASES,
    SHARE,
    SIZE,
    Kind,
    choice,
    positive,
    text,
    whole,
)
from ckptbench.planning.drilloptions import DrillOptions
from ckptbench.specs.engines import (
    ENGINE_OF_OPTION,
    ENGINES,
    EngineOptions,
    EngineSpec,
    engine_spec,
)
from ckptbench.specs.stores import CLIENT_CHOICES, Client, StoreKind, client_for, store_kind
from ckptbench.specs.strategies import STRATEGIES, StrategySpec, strategy_spec
from ckptbench.workloads.dtypes import dtype_name
from ckptbench.workloads.shape import Shape
from ckptbench.workloads.shards import MAX_RANKS

MAX_SEED = 2**53 - 1  # The largest integer that every JSON reader keeps exactly.

_RANKS = whole(1, MAX_RANKS)
_Storage = partial(Option, group="Storage")
_Workload = partial(Option, group="Workload")
_Model = partial(Option, group="Model workloads")
_Training = partial(Option, group="Ranks and method")
_Schedule = partial(Option, group="Schedule")
_Tuning = partial(Option, group="Tuning")


E = TypeVar("E", bound=EngineOptions)

if TYPE_CHECKING:
    _OfEngines = DrillOptions
else:
    _OfEngines = defstruct(
        "_OfEngines",
        [
            (field.name, field.type, field.default)
            for engine in ENGINES.values()
            for field in structs.fields(engine.options)
        ],
        bases=(DrillOptions,),
        frozen=True,
        kw_only=True,
    )


def _engine_name(typed: str) -> str:
    """A built-in name takes any letter case. Anything else names a user's code, as it is typed."""
    name = text("NAME").parse(typed)
    return name.lower() if name.lower() in ENGINES else str(name)


class Config(_OfEngines, frozen=True, kw_only=True):
    """Each engine's own options are fields too, from `parts/engines.py`, and so are a drill's."""

    backend: Annotated[
        str,
        _Storage(
            text("NAME"),
            "local, s3, gcs or fsspec. Default: inferred from the place.",
            sweep=True,
            effect="defines",
        ),
    ] = "local"
    target: str = ""
    endpoint_url: Annotated[
        str | None,
        _Storage(text("URL"), "An S3-compatible store or a GCS emulator.", effect="none"),
    ] = None
    sandbox: bool = False
    client: Annotated[
        str | None,
        _Storage(
            choice(*CLIENT_CHOICES),
            f"An object store's library: {', '.join(CLIENT_CHOICES)}. Default: boto3 or google.",
            sweep=True,
            effect="defines",
            of_reader=True,
        ),
    ] = None
    direct: Annotated[
        bool,
        _Storage(
            FLAG,
            "Direct I/O on a folder. Default: on.",
            negatable=True,
            effect="defines",
            of_reader=True,
        ),
    ] = True
    fsync: Annotated[
        bool,
        _Storage(FLAG, "Sync files and folders. Default: on.", negatable=True, effect="defines"),
    ] = True

    file_order: Annotated[
        str,
        _Storage(
            choice("auto", "sequential", "parallel"),
            "Within one file of a folder: sequential or parallel I/O. Default: by the mount.",
            sweep=True,
            of_reader=True,
        ),
    ] = "auto"
    node_local: Annotated[
        bool,
        _Storage(
            FLAG,
            "On several hosts, let each write to its own folder of that name.",
            effect="defines",
        ),
    ] = False

    workload: Annotated[
        str,
        _Workload(
            text("NAME|PATH"),
            "A preset, a workload file, a Hugging Face model or a checkpoint. Default: mixed.",
            sweep=True,
        ),
    ] = "mixed"
    size_per_rank_bytes: Annotated[
        int | None,
        _Workload(SIZE, "Reach this payload by resizing the largest files.", sweep=True),
    ] = None
    read_as: Annotated[
        str | None,
        _Workload(
            choice("newest", "whole"),
            "Take a folder's newest checkpoint, or the whole folder as one. Default: by its files.",
            effect="none",
        ),
    ] = None
    data: Annotated[
        str,
        _Workload(
            choice("random", "weights", "zeros"),
            "How well the bytes compress: random (default), weights or zeros.",
            effect="defines",
        ),
    ] = "random"
    stream: Annotated[
        bool,
        _Workload(FLAG, "Hold no state: make and check each part as it moves.", effect="defines"),
    ] = False
    whole_job: Annotated[
        bool,
        _Workload(
            FLAG, "With --stream: share out the files of all --world-size ranks.", effect="defines"
        ),
    ] = False
    seed: Annotated[
        int,
        _Workload(
            whole(0, MAX_SEED),
            "The data's seed. Default: a fresh one for each case.",
            effect="none",
        ),
    ] = 0

    optimizer: Annotated[
        str | None,
        _Model(
            choice("adam", "none"), "adam (default; a checkpoint's is none) or none.", sweep=True
        ),
    ] = None
    layout: Annotated[
        str | None,
        _Model(choice("fsdp", "ddp", "rank0"), "fsdp (default), ddp or rank0.", sweep=True),
    ] = None
    tp: Annotated[int | None, _Model(_RANKS, "Tensor-parallel ranks.", sweep=True)] = None
    pp: Annotated[int | None, _Model(_RANKS, "Pipeline stages.", sweep=True)] = None
    ep: Annotated[int | None, _Model(_RANKS, "Expert-parallel ranks.", sweep=True)] = None
    replicas: Annotated[int | None, _Model(_RANKS, "Copies of an fsdp layout.", sweep=True)] = None
    dtype: Annotated[
        str | None, _Model(Kind("NAME", dtype_name), "The weights' type. Default: the model's own.")
    ] = None
    scale: Annotated[
        float | None, _Model(positive(SHARE), "Shrink it to this share of its bytes.", sweep=True)
    ] = None
    world_size: Annotated[
        int | None, _Model(_RANKS, "Play the first --ranks of a job of this size.")
    ] = None

    ranks: Annotated[
        int,
        _Training(
            _RANKS, "Processes. Default: 2, or one for each GPU.", sweep=True, effect="defines"
        ),
    ] = 2
    device: Annotated[
        str,
        _Training(
            choice("auto", "cpu", "cuda"),
            "Where the state lives: auto, cpu or cuda.",
            effect="defines",
            of_reader=True,
        ),
    ] = "auto"
    engine: Annotated[
        str,
        _Training(
            Kind("NAME|FILE", _engine_name),
            f"{', '.join(ENGINES)}, or your own FILE.py or module. Default: native.",
            sweep=True,
            effect="defines",
        ),
    ] = "native"
    strategy: Annotated[
        str,
        _Training(
            choice(*STRATEGIES),
            f"{', '.join(STRATEGIES)}. Default: sync,async.",
            sweep=True,
            effect="defines",
        ),
    ] = "sync"
    staging_dir: Annotated[
        str | None,
        _Training(text("FOLDER"), "Where `staged` writes first. Default: the temp folder."),
    ] = None

    iterations: Annotated[
        int,
        _Schedule(
            whole(1, 100_000), "Measured saves, and as many loads. Default: 5.", effect="samples"
        ),
    ] = 5
    duration_s: Annotated[
        float | None,
        _Schedule(positive(DURATION), "Save and load for this long, in place of --iterations."),
    ] = None
    phases: Annotated[
        str,
        _Schedule(PHASES, "save,load (default), or save to read nothing.", effect="defines"),
    ] = "save,load"
    warmup: Annotated[
        int, _Schedule(whole(0, 1000), "Unmeasured saves. Default: 1.", effect="samples")
    ] = 1
    interval_s: Annotated[
        float | None,
        _Schedule(
            DURATION,
            "Training time between saves. Default: until the last save has committed.",
            sweep=True,
            effect="defines",
        ),
    ] = None
    compute: Annotated[
        str,
        _Schedule(
            choice("idle", "train"),
            "A step sleeps (idle, the default), or trains a small model (train).",
            effect="defines",
        ),
    ] = "idle"
    step_time_s: Annotated[float, _Schedule(DURATION, "Length of a step. Default: 50ms.")] = 0.05
    keep_last: Annotated[
        int | None,
        _Schedule(
            whole(1, 1_000_000), "Retain the newest N checkpoints. Default: all; 2 for --duration."
        ),
    ] = None
    keep_data: Annotated[
        bool, _Schedule(FLAG, "Leave the checkpoints on the target.", effect="none")
    ] = False

    part_size_bytes: Annotated[
        int,
        _Tuning(
            SIZE,
            "Bytes in one request. Default: to suit backend and size.",
            sweep=True,
            of_reader=True,
        ),
    ] = 0
    concurrency: Annotated[
        int,
        _Tuning(
            whole(1, 1024),
            "Requests in flight a rank. Default: 16; 32 on a store.",
            sweep=True,
            of_reader=True,
        ),
    ] = 16
    hang_timeout_s: Annotated[
        float,
        _Tuning(
            positive(DURATION),
            "The longest a rank may make no progress. Default: 300s.",
            effect="none",
            of_reader=True,
        ),
    ] = 300.0
    calibrate: Annotated[
        bool,
        _Tuning(
            FLAG, "Also measure with the storage taken out, to find our own limit.", effect="none"
        ),
    ] = False
    trace: Annotated[
        bool,
        Option(
            FLAG,
            "Keep single requests, for -o FILE.trace.json.",
            group="Output",
            effect="samples",
            of_reader=True,
        ),
    ] = False
    inject: Annotated[
        tuple[Injection, ...],
        _Training(INJECTION, "slow:rank=1,rate=20MB/s or error:rank=1,step=2.", repeat=True),
    ] = ()

    @property
    def engine_spec(self) -> EngineSpec:
        return engine_spec(self.engine)

    @property
    def engine_entry(self) -> str:
        return (self.stream and self.engine_spec.stream_entry) or self.engine_spec.entry

    @property
    def strategy_spec(self) -> StrategySpec:
        return strategy_spec(self.strategy)

    @property
    def store_kind(self) -> StoreKind:
        return store_kind(self.backend)

    @property
    def client_spec(self) -> Client:
        return client_for(self.store_kind, self.client)

    @property
    def shape(self) -> Shape:
        return Shape(**{field: getattr(self, field) for field in Shape.__struct_fields__})

    @property
    def has_loads(self) -> bool:
        return self.phases != "save"

    @property
    def is_subset(self) -> bool:
        """Whether the files of only some of a larger job's ranks are moved."""
        return bool(self.world_size) and not self.whole_job

    @property
    def delegates(self) -> bool:
        """Whether the engine's framework may carry the strategy out by itself."""
        return self.strategy_spec in self.engine_spec.own_strategies

    def engine_options(self, kind: type[E]) -> E:
        return kind(**{field: getattr(self, field) for field in kind.__struct_fields__})

    def flat(self) -> dict[str, str | float | bool | None]:
        """Give every setting as one plain value, for a table's cell."""
        return {
            field: " ".join(map(str, value)) or None if isinstance(value, tuple) else value
            for field, value in structs.asdict(self).items()
        } | {"client": self.client_spec.name}


SETTINGS = dict(sorted(options_of(Config).items(), key=lambda item: item[0] in ENGINE_OF_OPTION))
"""The options of a case, with the engines' own last. Case ids name swept values in this order."""
DRILL_FIELDS = tuple(field for field, option in SETTINGS.items() if option.group == "Drill")
READER_FIELDS = tuple(field for field, option in SETTINGS.items() if option.of_reader)
