"""Tell from a checkpoint's file names which rank wrote each file."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from ckptbench.workloads.filenames import is_training_state
from ckptbench.workloads.shards import MAX_RANKS

# Megatron's folders are mp_rank_TENSOR, then _STAGE and _EXPERTS where the job has them.
_TENSOR = re.compile(r"(?:[mt]p_rank|-model)_(\d{1,6})(?:_(\d{3})(?!\d))?(?:_(\d{3})(?!\d))?")
_STAGE = re.compile(r"(?<!zero_)(?<![a-z])pp_rank_(\d{1,6})")
_REPLICA = re.compile(r"(?:zero_pp|dp|expp|(?<![a-z])ep)_rank_(\d{1,6})")
# DeepSpeed names these files for a layer or an expert, and not for the rank that holds it.
_LAYER = re.compile(r"layer_(\d{1,6})-model_")
_EXPERT = re.compile(r"expert_(\d{1,6})_mp_rank")
_FROM_ZERO = re.compile(
    r"(?:^|/)__(\d{1,6})_\d+\.distcp|(?:r(?:ng|andom)_states?_|consolidated\.)(\d{1,6})(?!\d)", re.I
)
_FROM_ZERO_OR_ONE = [
    re.compile(rf"(?<!lora_){word}[-_.=]?(\d{{1,6}})(?!\d{more})", re.I)
    for word, more in (("rank", ""), ("shard", "|-of-"))
]


class _Place(NamedTuple):
    replica: int
    stage: int
    tensor: int


def writers_of(names: Sequence[str]) -> tuple[int, ...]:
    """Find the rank that wrote each file. Empty if nothing shows that a training job wrote them."""
    ranks = _numbered(names) | _in_a_mesh(names)
    if not ranks and not any(map(is_training_state, names)):
        return ()
    if len(set(ranks.values())) == 1:
        ranks = {}
    return tuple(ranks.get(name, 0) % MAX_RANKS for name in names)


def _numbered(names: Sequence[str]) -> dict[str, int]:
    ranks: dict[str, int] = {}
    for pattern in reversed(_FROM_ZERO_OR_ONE):
        numbers = _numbers(pattern, names)
        first = 1 if min(numbers.values(), default=0) == 1 else 0
        ranks |= {name: number - first for name, number in numbers.items()}
    return ranks | _numbers(_FROM_ZERO, names)


def _numbers(pattern: re.Pattern[str], names: Sequence[str]) -> dict[str, int]:
    matches = {name: pattern.search(name) for name in names}
    return {name: int(match[match.lastindex or 0]) for name, match in matches.items() if match}


def _in_a_mesh(names: Sequence[str]) -> dict[str, int]:
    """Count tensor-parallel ranks first, then stages, then replicas."""
    stages, replicas = _numbers(_STAGE, names), _numbers(_REPLICA, names)
    places = {
        name: _Place(
            replica=replicas.get(name, int(match[3] or 0)),
            stage=stages.get(name, int(match[2] or 0)),
            tensor=int(match[1]),
        )
        for name in names
        if (match := _TENSOR.search(name))
    }
    parts = sorted({(place.stage, place.tensor) for place in places.values()})
    numbers = {part: number for number, part in enumerate(parts)}
    ranks = {
        name: place.replica * len(parts) + numbers[place.stage, place.tensor]
        for name, place in places.items()
    }

    layers = _numbers(_LAYER, list(places))
    width = len({places[name].tensor for name in layers})
    for name, stage in _dealt(layers, len(parts) // max(width, 1)).items():
        ranks[name] += stage * width
    groups = {replicas[name] for name in replicas if "expp_rank" in name}
    for name, group in _dealt(_numbers(_EXPERT, list(places)), len(groups)).items():
        ranks[name] += group * len(parts)
    return ranks


def _dealt(numbers: dict[str, int], holders: int) -> dict[str, int]:
    """Give each holder an equal run of the numbers."""
    order = {number: place for place, number in enumerate(sorted(set(numbers.values())))}
    return {name: order[number] * holders // len(order) for name, number in numbers.items()}
