"""The settings that choose a workload, size it and divide it among the ranks."""

from dataclasses import dataclass
from functools import partial
from typing import Annotated

from ckptbench.options.option import Option
from ckptbench.options.values import (
    FLAG,
    SHARE,
    SIZE,
    Kind,
    choice,
    positive,
    text,
    whole,
)
from ckptbench.workloads.dtypes import dtype_name
from ckptbench.workloads.shards import MAX_RANKS

DIVIDING_FIELDS = ("layout", "tp", "pp", "ep", "replicas")
MODEL_FIELDS = (*DIVIDING_FIELDS, "optimizer", "dtype", "scale", "world_size")
SHAPING_FIELDS = ("size_per_rank_bytes", *MODEL_FIELDS)
MAX_SEED = 2**53 - 1  # The largest integer that every JSON reader keeps exactly.

_RANKS = whole(1, MAX_RANKS)
_Workload = partial(Option, group="Workload")
_Model = partial(Option, group="Model workloads")
_Training = partial(Option, group="Ranks and method")


@dataclass(frozen=True, kw_only=True)
class Contents:
    """Which workload is saved, and what its bytes are."""

    workload: Annotated[
        str,
        _Workload(
            text("NAME|PATH"),
            "What to save: a preset such as kb, mb, gb or llama3-8b, a recording, a workload "
            "file, a Hugging Face model or a checkpoint. Default: mixed.",
            sweep=True,
        ),
    ] = "mixed"
    read_as: Annotated[
        str | None,
        _Workload(
            choice("newest", "whole"),
            "newest uses a folder's newest checkpoint, and whole treats the entire folder as "
            "one checkpoint. Default: inferred from its files.",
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
        _Workload(
            FLAG,
            "Generate and verify the data on the fly, so that a checkpoint can be larger than "
            "memory.",
            effect="defines",
        ),
    ] = False
    whole_job: Annotated[
        bool,
        _Workload(
            FLAG,
            "With --stream, let the running ranks write the files of all --world-size ranks.",
            effect="defines",
        ),
    ] = False
    seed: Annotated[
        int,
        _Workload(
            whole(0, MAX_SEED),
            "The random seed for the data. Default: a new seed for each case.",
            effect="none",
        ),
    ] = 0


@dataclass(frozen=True, kw_only=True)
class Shape:
    """How large a workload is, and how ranks divide it. `None` leaves that to the workload."""

    size_per_rank_bytes: Annotated[
        int | None,
        _Workload(
            SIZE, "The bytes that each rank saves, for a workload of plain files.", sweep=True
        ),
    ] = None
    optimizer: Annotated[
        str | None,
        _Model(
            choice("adam", "none"),
            "The optimizer state to add: adam or none. Default: adam, or none for an "
            "existing checkpoint.",
            sweep=True,
        ),
    ] = None
    layout: Annotated[
        str | None,
        _Model(
            choice("fsdp", "ddp", "rank0"),
            "How the model is divided among the ranks: fsdp (default), ddp or rank0.",
            sweep=True,
        ),
    ] = None
    tp: Annotated[int | None, _Model(_RANKS, "Tensor-parallel ranks.", sweep=True)] = None
    pp: Annotated[int | None, _Model(_RANKS, "Pipeline stages.", sweep=True)] = None
    ep: Annotated[int | None, _Model(_RANKS, "Expert-parallel ranks.", sweep=True)] = None
    replicas: Annotated[
        int | None,
        _Model(_RANKS, "The number of replicas of an fsdp layout, as in HSDP.", sweep=True),
    ] = None
    dtype: Annotated[
        str | None,
        _Model(Kind("NAME", dtype_name), "The data type of the weights. Default: the model's own."),
    ] = None
    scale: Annotated[
        float | None,
        _Model(
            positive(SHARE),
            "Shrink a model or checkpoint to this fraction of its size.",
            sweep=True,
        ),
    ] = None
    world_size: Annotated[
        int | None, _Model(_RANKS, "Run only the first --ranks ranks of a job with this many.")
    ] = None
    ranks: Annotated[
        int,
        _Training(
            _RANKS,
            "The number of processes. Default: 2, or one for each GPU.",
            sweep=True,
            effect="defines",
        ),
    ] = 2
