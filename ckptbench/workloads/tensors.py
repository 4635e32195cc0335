"""A model as a list of whole tensors, each with its place in tensor, pipeline and expert splits."""

import math
import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from msgspec import Struct, structs

from ckptbench.errors import UsageError
from ckptbench.workloads.dtypes import DTYPES

MAX_TENSORS = 1_000_000
FIRST, LAST = -1, -2
"""The `block` of a tensor that lies before, or after, all repeated blocks."""

_BLOCK = re.compile(r"(.*?)(?:^|\.)(\d{1,9})(?:\.|$)")
_EXPERT = re.compile(r"experts\.(?:\w+\.)?(\d{1,9})\.")
_EMBEDDING = re.compile(r"embed|wte|wpe|shared\.weight")
_SPLIT_BY_COLUMN = re.compile(
    r"\.(o_proj|out_proj|down_proj|w2|wo|fc2|o|dense_4h_to_h)\.weight$|experts\.\d+\.(down_proj|w2)$"
)
# Megatron stacks all layers in one tensor, and transformers and torchtitan a layer's experts.
_STACKED_LAYERS = re.compile(r"(?:^|\.)layers\.(?!\d)")
_STACKED_EXPERTS = re.compile(
    r"(?:^|\.)experts\.(?!(?:\w+\.)?\d)|(?<=moe)\.(?=(?:in|out)put_linear\.)"
)
_ROUTER = re.compile(r"\.(gate|router)\.weight$")


class Named(NamedTuple):
    name: str
    dtype: str
    shape: tuple[int, ...]
    trained: bool = True
    """Whether it is a parameter, and no buffer."""


class Tensor(Struct, frozen=True, array_like=True):
    """A placed tensor. Manifests store these, so no kept checkpoint depends on the rules below."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    trained: bool
    block: int
    tp_dim: int | None
    expert: int | None

    @property
    def size_bytes(self) -> int:
        return math.prod(self.shape) * DTYPES[self.dtype].size_bytes


def arrange(named: Sequence[Named]) -> tuple[Tensor, ...]:
    """Place tensors by the names that transformers usually give them."""
    if not any(math.prod(each.shape) for each in named):
        raise UsageError("it holds no tensor")
    named = _unstacked(_unstacked(named, _STACKED_LAYERS, "layers"), _STACKED_EXPERTS, "experts")
    stacks: dict[str, int] = {}
    places = [
        (stacks.setdefault(match[1], len(stacks)), int(match[2])) if match else None
        for match in (_BLOCK.match(each.name) for each in named)
    ]
    blocks = {place: index for index, place in enumerate(sorted(set(filter(None, places))))}
    return tuple(
        Tensor(
            *each,
            block=blocks[place] if place else _outer_block(each.name),
            tp_dim=tp_dim_of(each),
            expert=int(expert[1]) if (expert := _EXPERT.search(each.name)) else None,
        )
        for each, place in zip(named, places, strict=True)
    )


def _outer_block(name: str) -> int:
    """Place a tensor that is in no repeated block: embeddings come first, and all else last."""
    return FIRST if _EMBEDDING.search(name) else LAST


def _unstacked(named: Sequence[Named], pattern: re.Pattern[str], word: str) -> list[Named]:
    """Give each layer or expert its own tensors, where one tensor holds them all.

    Split along its first dimension, such a stack would land on as few ranks as it has members.
    """
    shapes: dict[str, list[tuple[int, ...]]] = {}
    prefixes = [_before_the_end(pattern, each.name) if each.shape else None for each in named]
    for each, prefix in zip(named, prefixes, strict=True):
        if prefix:
            shapes.setdefault(prefix, []).append(each.shape)
    counts = {prefix: own[0][0] for prefix, own in shapes.items() if _is_a_stack(own)}
    if sum(counts.get(prefix or "", 1) for prefix in prefixes) > MAX_TENSORS:
        raise UsageError(f"it is past the limit of {MAX_TENSORS:,} tensors")
    single: list[Named] = []
    for each, prefix in zip(named, prefixes, strict=True):
        if prefix not in counts:
            single.append(each)
            continue
        start, rest = prefix.removesuffix(f"{word}."), each.name.removeprefix(prefix)
        for number in range(counts[prefix]):
            single.append(
                each._replace(name=f"{start}{word}.{number}.{rest}", shape=each.shape[1:])
            )
    return single


def _before_the_end(pattern: re.Pattern[str], name: str) -> str | None:
    match = pattern.search(name)
    return name[: match.end()] if match else None


def _is_a_stack(shapes: Sequence[tuple[int, ...]]) -> bool:
    return len({shape[0] for shape in shapes}) == 1 and max(map(len, shapes)) > 2


def tp_dim_of(tensor: Named) -> int | None:
    if len(tensor.shape) < 2 or _ROUTER.search(tensor.name):
        return None
    return 1 if _SPLIT_BY_COLUMN.search(tensor.name) else 0


def resized(tensors: Iterable[Tensor], scale: float, dtype: str | None) -> tuple[Tensor, ...]:
    """Shrink tensors to a share of their elements, and give the parameters another type."""
    return tuple(
        structs.replace(
            each,
            shape=scaled_shape(each.shape, scale),
            dtype=dtype if dtype and each.trained and "float" in each.dtype else each.dtype,
        )
        for each in tensors
    )


def scaled_shape(shape: tuple[int, ...], scale: float) -> tuple[int, ...]:
    """Scale a shape by its two longest dimensions. The longest makes up for rounding."""
    if scale == 1 or not shape or not all(shape):
        return shape
    sizes = list(shape)
    longest, *others = sorted(range(len(shape)), key=lambda dim: -shape[dim])
    for dim in others[:1]:
        sizes[dim] = max(1, round(shape[dim] * math.sqrt(scale)))
        scale *= shape[dim] / sizes[dim]
    sizes[longest] = max(1, round(shape[longest] * scale))
    return tuple(sizes)
