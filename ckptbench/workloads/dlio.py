"""Read a checkpoint workload of DLIO's or MLPerf Storage's, from its YAML file."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct, structs

from ckptbench.errors import UsageError, first_line, unknown_name
from ckptbench.textfile import read_text
from ckptbench.units import listed
from ckptbench.workloads.kinds import FileSizes, Mlperf, Origin, Workload
from ckptbench.workloads.mlperf import MlperfWork
from ckptbench.workloads.parallel import stage_of_block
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
    model_size: Size = 0
    model_datatype: str = "fp16"
    optimizer_datatype: str = "fp32"
    layer_parameters: list[Size] = []
    optimization_groups: list[Size] = []
    transformer: _Transformer = msgspec.field(default_factory=_Transformer)
    parallelism: _Parallelism = msgspec.field(default_factory=_Parallelism)


def read_dlio(path: Path, presets: Iterable[MlperfWork]) -> Workload:
    """`presets` give the job's size, where the file is one of theirs and leaves that open."""
    document = _document(path)
    try:
        model = msgspec.convert(document["model"], _Model, strict=False)
    except msgspec.ValidationError as error:
        raise UsageError(str(error).replace("`$.", "`model.")) from None
    used = {"model": msgspec.to_builtins(model)}
    ignored = listed(list(_unused(document, used)), 20) or "no key"
    split, dp = model.parallelism, max(model.parallelism.data, 1)
    if split.tensor * split.pipeline * dp > MAX_RANKS:
        raise UsageError(f"it is past the limit of {MAX_RANKS:,} ranks")
    read_as = f"a DLIO checkpoint, ignoring {ignored}"
    if split.data < 1:
        read_as += "; it names no data-parallel size, so --ranks decides that"
    if _is_mlperfs_kind(model):
        work = _work(model, dp)
        same = (each for each in presets if structs.replace(each, ranks=work.ranks, dp=dp) == work)
        usual = next((each.ranks for each in same if split.data < 1), None)
        return Mlperf(path.stem, "", work, usual, origin=Origin(read_as))
    files = [(size, rank) for size, rank in _files(model, dp) if size]
    if not 0 < len(files) <= MAX_FILES_PER_RANK:
        raise UsageError("its model gives no checkpoint: it needs num_layers or model_size")
    read_as = read_as.replace("so --ranks decides that", "so one replica is assumed")
    sizes, writers = zip(*files, strict=True)
    return FileSizes(path.stem, "", sizes, writers, origin=Origin(read_as))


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
    grouped = split.zero_stage == 3 or (split.zero_stage > 0 and split.pipeline > 1)
    return by_shape and items == (2, 4) and grouped and not _has_own_state(model)


def _has_own_state(model: _Model) -> bool:
    return model.type != "transformer" and model.model_size > 0


def _work(model: _Model, dp: int) -> MlperfWork:
    sizes, split = model.transformer, model.parallelism
    return MlperfWork(
        ranks=split.tensor * split.pipeline * dp,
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
    """Yield each file's size and writer, for the settings that MLPerf's own models do not have."""
    split, layers = model.parallelism, max(model.num_layers, 0)
    dp = dp if split.zero_stage else 1  # Without ZeRO only the first replica writes.
    work = _work(model, dp) if layers else None
    for rank in range(split.tensor * split.pipeline * dp):
        *weights, optimizer = [f.payload_bytes for f in work.files_of(rank)] if work else [0]
        weights = [size // 2 * _item_bytes(model.model_datatype) for size in weights]
        optimizer = optimizer // 4 * _item_bytes(model.optimizer_datatype)
        if model.layer_parameters:
            stage = rank // split.tensor % split.pipeline
            own = sum(stage_of_block(n, layers, split.pipeline) == stage for n in range(layers))
            weights = [sum(size // split.tensor for size in model.layer_parameters)] * own
        if model.optimization_groups:
            optimizer = 3 * sum(model.optimization_groups)
        if split.zero_stage in (0, 3) or split.pipeline == 1:
            weights = [sum(weights)]
        if split.zero_stage == 3 or rank < split.tensor * split.pipeline:
            yield from ((size, rank) for size in weights)
        yield from ((optimizer, rank), (model.model_size * _has_own_state(model), rank))


def _item_bytes(datatype: str) -> int:
    if datatype.lower() not in _ITEM_BYTES:
        raise unknown_name("datatype", datatype, _ITEM_BYTES)
    return _ITEM_BYTES[datatype.lower()]
