"""A published model often holds its weights in several formats and precisions. Pick one copy."""

import re
from contextlib import suppress
from pathlib import Path, PurePath
from typing import NamedTuple

from ckptbench.errors import UsageError
from ckptbench.textfile import parse_json, read_text
from ckptbench.units import format_size
from ckptbench.workloads import existing, filenames
from ckptbench.workloads.listing import are_close
from ckptbench.workloads.locate import PIPELINE_INDEX

_EXPORTS = re.compile(
    r"(^|/)(original|onnx|openvino|coreml|metal)/|\.(onnx_data|ot|tflite|pb)$", re.I
)
_SHARD = re.compile(r"-\d+-of-(\d+)|(?<=consolidated)\.\d+")
_PRECISION = re.compile(r"[-._](b?f(p|loat)?(8|16|32)|(non_?)?ema(only)?|i?q\d\w*)(?=\.)")
_USUAL_STEM = re.compile(r"(diffusion_)?(pytorch_|tf_|flax_|openvino_)?model|consolidated")
_LOADED_FIRST = (".safetensors", ".bin")


class _Copy(NamedTuple):
    """What the files of one copy have in common. A library loads the one that sorts first."""

    format_rank: int
    is_consolidated: bool
    is_variant: bool
    is_unindexed: bool
    name: str


def spare_copies(root: Path, files: dict[str, int]) -> list[str]:
    """List the files that repeat weights which other files hold."""
    weights = [name for name in files if filenames.is_tensor_file(name) or _EXPORTS.search(name)]
    used = [name for name in weights if not _EXPORTS.search(name)] or weights
    if PIPELINE_INDEX in files:
        used = _components(root, used) or used
    indexed = _indexed(root, files)
    families: dict[tuple[PurePath, str], dict[_Copy, list[str]]] = {}
    for name in used:
        family, copy = _placed(name, indexed)
        families.setdefault(family, {}).setdefault(copy, []).append(name)
    kept = {name for copies in families.values() for name in _preferred(root, copies, files)}
    return [name for name in weights if name not in kept]


def _components(root: Path, weights: list[str]) -> list[str]:
    """Keep a pipeline's own parts. A file beside them holds the whole pipeline once more."""
    index = parse_json(read_text(root / PIPELINE_INDEX), PIPELINE_INDEX)
    inside = [name for name in weights if "/" in name]
    named = [name for name in inside if isinstance(index, dict) and name.split("/")[0] in index]
    return named or inside


def _indexed(root: Path, files: dict[str, int]) -> set[str]:
    named: set[Path] = set()
    for name in files:
        with suppress(UsageError):
            if ".index." in name and name.endswith(".json"):
                named.update(existing.indexed_files(root / name))
    return {str(path.relative_to(root)) for path in named}


def _placed(name: str, indexed: set[str]) -> tuple[tuple[PurePath, str], _Copy]:
    path = PurePath(name)
    lower = path.name.lower()
    unsharded = _SHARD.sub("", lower)
    plain = PurePath(_PRECISION.sub("", unsharded))
    copy = _Copy(
        format_rank=(*_LOADED_FIRST, plain.suffix).index(plain.suffix),
        is_consolidated=plain.stem == "consolidated",
        is_variant=plain.name != unsharded,
        is_unindexed=name not in indexed,
        name=_SHARD.sub(r"-\1", lower),
    )
    return (path.parent, "" if _USUAL_STEM.fullmatch(plain.stem) else plain.stem), copy


def _preferred(root: Path, copies: dict[_Copy, list[str]], sizes: dict[str, int]) -> list[str]:
    first, *others = sorted(copies)
    size_bytes = {copy: sum(sizes[name] for name in names) for copy, names in copies.items()}
    for other in others:
        if other[:-1] == first[:-1] and not are_close(size_bytes[first], size_bytes[other]):
            one, two = (
                f"{copies[copy][0]} ({format_size(size_bytes[copy])})" for copy in (first, other)
            )
            raise UsageError(
                f"{one} and {two} look like two versions of the same weights. Give one, such as "
                f"--workload {root / copies[first][0]}, or --read-as whole to add them up"
            )
    return copies[first]
