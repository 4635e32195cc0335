"""Read a checkpoint workload of DLIO's or MLPerf Storage's, from its YAML file."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct, structs

from ckptbench.errors import UsageError, first_line, unknown_name
from ckptbench.textfile import read_text
from ckptbench.units import listed
from ckptbench.workloads.kinds import AnyWork, FileSizes, Mlperf, Origin, Workload
from ckptbench.workloads.mlperf import MlperfWork, mlperf_work
from ckptbench.workloads.parallel import stage_of_block
from ckptbench.workloads.shape import Shape
from ckptbench.workloads.shards import MAX_FILES_PER_RANK, MAX_RANKS
from ckptbench.workloads.tables import Positive

Size = Annotated[int, Meta(ge=0, le=2**50)]
_ITEM_BYTES = {"fp64": 8, "fp32": 4, "fp16": 2, "bf16": 2, "int8": 1, "uint8": 1}


# The defaults are DLIO's.
class _Transformer(Struct):
    hidden_size: Positive = 2048
    ffn_hidden_size: Positive = 8192
    vocab_size: Positive = 32000
    num_attention_heads: Positive = 32
    num_kv_heads: Positive = 8


class _Parallelism(Struct):
    tensor: Positive = 1
    pipeline: Positive = 1
    data: int = -1
    zero_stage: Annotated[int, Meta(ge=0, le=3)] = 0


class _Model(Struct):
    type: str = ""
    num_layers: Annotated[int, Meta(le=10_000)] = -1
    model_size_bytes: Size = 0
    model_size: Size = 0
    """The older name of `model_size_bytes`."""
    model_datatype: str = "fp16"
    optimizer_datatype: str = "fp32"
    layer_parameters: list[Size] = []
    optimization_groups: list[Size] = []
    transformer: _Transformer = msgspec.field(default_factory=_Transformer)
    parallelism: _Parallelism = msgspec.field(default_factory=_Parallelism)

    @property
    def own_state_bytes(self) -> int:
        """The size of one more file for each writer, which a transformer does not have."""
        return 0 if self.type == "transformer" else self.model_size_bytes or self.model_size

    @property
    def replica_ranks(self) -> int:
        return self.parallelism.tensor * self.parallelism.pipeline


@dataclass(frozen=True)
class _DlioFiles(Workload):
    """A DLIO workload with settings that MLPerf's own models do not have."""

    model: _Model

    fields = ("scale",)

    def resolve(self, shape: Shape) -> AnyWork:
        one = self.model.replica_ranks
        world = max(shape.ranks, one * max(self.model.parallelism.data, 1))
        if world % one:
            raise UsageError(f"{world} ranks are no multiple of the {one} that hold one replica")
        files = [(size, rank) for size, rank in _files(self.model, world // one) if size]
        if not 0 < len(files) <= MAX_FILES_PER_RANK:
            raise UsageError(
                "its model gives no checkpoint: it needs num_layers or model_size_bytes"
            )
        sizes, writers = zip(*files, strict=True)
        return FileSizes(self.name, "", sizes, writers).resolve(shape)

    def default_ranks(self, shape: Shape) -> int:
        one, replicas = self.model.replica_ranks, self.model.parallelism.data
        return one * max(replicas if replicas > 0 else shape.ranks // one, 1)


def read_dlio(path: Path, presets: Iterable[MlperfWork]) -> Workload:
    """Read a DLIO file. If it names no job size, that of the preset with its model is used."""
    document = _document(path)
    try:
        model = msgspec.convert(document["model"], _Model, strict=False)
    except msgspec.ValidationError as error:
        raise UsageError(str(error).replace("`$.", "`model.")) from None
    used = {"model": msgspec.to_builtins(model)}
    ignored = listed(list(_unused(document, used)), 20)
    split, dp = model.parallelism, max(model.parallelism.data, 1)
    if split.tensor * split.pipeline * dp > MAX_RANKS:
        raise UsageError(f"it is past the limit of {MAX_RANKS:,} ranks")
    read_as = f"a DLIO checkpoint, ignoring {ignored}" if ignored else "a DLIO checkpoint"
    if split.data < 1 and split.zero_stage:
        read_as += "; it names no data-parallel size, so --ranks decides that"
    if _is_mlperfs_kind(model):
        work = _work(model, dp)
        same = (each for each in presets if structs.replace(each, ranks=work.ranks, dp=dp) == work)
        usual = next((each.ranks for each in same if split.data < 1), None)
        return Mlperf(path.stem, "", work, usual, origin=Origin(read_as))
    return _DlioFiles(path.stem, "", model, origin=Origin(read_as))


def _document(path: Path) -> dict[str, Any]:
    import yaml

    try:
        document = yaml.safe_load(read_text(path))
    except (yaml.YAMLError, RecursionError, ValueError) as error:
        raise UsageError(f"it is not valid YAML: {first_line(error)}") from None
    if isinstance(document, dict) and isinstance(document.get("workload"), dict):
        document = document["workload"]
    if not isinstance(document, dict) or not isinstance(document.get("model"), dict):
        raise UsageError("it has no `model` section, so it is no checkpoint workload of DLIO's")
    return document


def _unused(given: dict[str, Any], used: dict[str, Any], above: str = "") -> Iterator[str]:
    for key, value in given.items():
        if isinstance(value, dict) and (key in used or f"{above}{key}" == "checkpoint"):
            inner = used.get(key)
            yield from _unused(value, inner if isinstance(inner, dict) else {}, f"{above}{key}.")
        elif key not in used:
            yield f"{above}{key}"


def _is_mlperfs_kind(model: _Model) -> bool:
    """Tell whether `MlperfWork` gives its very files, which can then be played in part."""
    split = model.parallelism
    by_shape = model.num_layers > 0 and not (model.layer_parameters or model.optimization_groups)
    items = _item_bytes(model.model_datatype), _item_bytes(model.optimizer_datatype)
    return by_shape and items == (2, 4) and split.zero_stage > 0 and not model.own_state_bytes


def _work(model: _Model, dp: int) -> MlperfWork:
    sizes, split = model.transformer, model.parallelism
    return mlperf_work(
        hidden=sizes.hidden_size,
        ffn=sizes.ffn_hidden_size,
        layers=model.num_layers,
        heads=sizes.num_attention_heads,
        kv_heads=sizes.num_kv_heads,
        vocabulary=sizes.vocab_size,
        tp=split.tensor,
        pp=split.pipeline,
        dp=dp,
        zero=3 if split.zero_stage == 3 else 1,
    )


def _files(model: _Model, dp: int) -> Iterator[tuple[int, int]]:
    """Yield each file's size and writer."""
    split, layers = model.parallelism, max(model.num_layers, 0)
    dp = dp if split.zero_stage else 1  # Without ZeRO only the first replica writes.
    work = _work(model, dp) if layers else None
    for rank in range(split.tensor * split.pipeline * dp):
        sizes = [file.payload_bytes for file in work.files_of(rank)] if work else [0]
        *weights, optimizer = sizes
        weights = [size // 2 * _item_bytes(model.model_datatype) for size in weights]
        optimizer = optimizer // 4 * _item_bytes(model.optimizer_datatype)
        if model.layer_parameters:
            stage = rank // split.tensor % split.pipeline
            own_layers = sum(
                stage_of_block(layer, layers, split.pipeline) == stage for layer in range(layers)
            )
            layer_bytes = sum(size // split.tensor for size in model.layer_parameters)
            weights = [layer_bytes] * own_layers
        if model.optimization_groups:
            optimizer = 3 * sum(model.optimization_groups)
        if split.zero_stage in (0, 3) or split.pipeline == 1:
            weights = [sum(weights)]
        if split.zero_stage == 3 or rank < split.tensor * split.pipeline:
            yield from ((size, rank) for size in weights)
        yield from ((optimizer, rank), (model.own_state_bytes, rank))


def _item_bytes(datatype: str) -> int:
    if datatype.lower() not in _ITEM_BYTES:
        raise unknown_name("datatype", datatype, _ITEM_BYTES)
    return _ITEM_BYTES[datatype.lower()]
