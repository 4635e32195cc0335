"""What the names of a checkpoint's files tell: training state, ranks and steps."""

import re
from collections.abc import Iterable, Sequence

from ckptbench.workloads.shards import MAX_RANKS

_TRAINING = re.compile(r"optim|scheduler\.(pt|bin)|r(ng|andom)_state|trainer_state|mp_rank_", re.I)
_TENSORS = re.compile(r"\.(safetensors|bin|pt|pth|ckpt|distcp|gguf|h5|msgpack|onnx|npz)$", re.I)
_TEXT = re.compile(r"\.(py|md|txt|ya?ml)$", re.I)
# DeepSpeed names a data-parallel rank and a model-parallel one. Megatron-LM adds a stage.
_DATA_PARALLEL = re.compile(r"zero_(?:pp|dp)_rank_(\d{1,6})")
_MODEL_PARALLEL = re.compile(r"(?:mp_rank|-model)_(\d{1,6})(?:_(\d{3})\b)?")
_RANK = re.compile(
    r"(?:^|/)__(\d{1,6})_\d+\.distcp|(?:rank|r(?:ng|andom)_states?|shard)[-_.=]?(\d{1,6})(?!\d|-of-)",
    re.I,
)
_STEP = re.compile(
    r"(.*?(?:step|checkpoint|ckpt|iter(?:ation)?|epoch)s?[-_=]?)(\d{1,18})(?!\d|-of-).*",
    re.I,
)


def is_training_state(name: str) -> bool:
    return bool(_TRAINING.search(name.rpartition("/")[2]) and not _TEXT.search(name))


def is_tensor_file(name: str) -> bool:
    return bool(_TENSORS.search(name))


def writers_of(names: Sequence[str]) -> tuple[int, ...]:
    """Find the rank that wrote each file. Empty if nothing shows that a training job wrote them."""
    split = [_MODEL_PARALLEL.search(name) for name in names]
    parts = sorted({(int(match[2] or 0), int(match[1])) for match in split if match})
    numbers = {part: number for number, part in enumerate(parts)}
    ranks: list[int | None] = []
    for name, match in zip(names, split, strict=True):
        if match:
            replica = int(found[1]) if (found := _DATA_PARALLEL.search(name)) else 0
            ranks.append(replica * len(parts) + numbers[int(match[2] or 0), int(match[1])])
        else:
            ranks.append(int(found[1] or found[2]) if (found := _RANK.search(name)) else None)
    if all(rank is None for rank in ranks) and not any(map(is_training_state, names)):
        return ()
    return tuple((rank or 0) % MAX_RANKS for rank in ranks)


def steps_among(names: Iterable[str]) -> list[str]:
    """List the top folders, or else files, that are named for a step each, oldest first."""
    tops = {name.partition("/")[:2] for name in names}
    for candidates in (
        [top for top, slash in tops if slash],
        [top for top, slash in tops if not slash and is_tensor_file(top)],
    ):
        series: dict[str, list[tuple[int, str]]] = {}
        for match in filter(None, map(_STEP.fullmatch, candidates)):
            series.setdefault(match[1], []).append((int(match[2]), match[0]))
        steps = max(series.values(), key=len, default=[])
        # Several files of one step, or several series, are the parts of a checkpoint.
        if len(series) == 1 and len(dict(steps)) == len(steps) > 1:
            return [name for _, name in sorted(steps)]
    return []
