"""The shapes and sizes of what a user already has. Its data is never read, nor its code run."""

import json
import math
import os
import re
import subprocess
import sys
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from ckptbench.errors import UsageError
from ckptbench.textfile import parse_json, read_text
from ckptbench.units import GIB, format_size
from ckptbench.workloads import dcp_metadata
from ckptbench.workloads.dtypes import DTYPES, dtype_name
from ckptbench.workloads.tensors import Named

SAFETENSORS = ".safetensors"

_MAX_HEADER_BYTES = 100_000_000  # The format's own limit.
_BUILD_TIMEOUT_S = 600
_BOOT = """\
import sys
sys.path[:] = sys.argv[1:]
from ckptbench.rank.state.meta_model import main
main()
"""
_BUFFER = re.compile(r"\.(attn|attention)\.(masked_)?bias$|running_(mean|var)$|inv_freq$")


def model_tensors(config: Path) -> list[Named]:
    """List a config's tensors. Another process builds the model, as that needs torch."""
    if not find_spec("transformers"):
        raise UsageError("a Hugging Face model needs transformers: pip install 'ckptbench[hf]'")
    try:
        done = subprocess.run(
            [sys.executable, "-c", _BOOT, *sys.path],
            input=json.dumps(parse_json(read_text(config), "it")),
            capture_output=True,
            text=True,
            timeout=_BUILD_TIMEOUT_S,
            env=os.environ | {"HF_HUB_OFFLINE": "1", "CUDA_VISIBLE_DEVICES": ""},
        )
    except subprocess.TimeoutExpired:
        raise UsageError(f"transformers took over {_BUILD_TIMEOUT_S} s to build it") from None
    if done.returncode:
        cause = done.stderr.strip().rpartition("\n")[2] or f"exit code {done.returncode}"
        raise UsageError(f"transformers cannot build it: {cause}")
    entries = json.loads(done.stdout.splitlines()[-1])
    return [
        Named(name, dtype_name(dtype), tuple(shape), trained)
        for name, dtype, shape, trained in entries
    ]


def safetensors_tensors(files: Sequence[Path], root: Path) -> list[Named]:
    """List some files' tensors. A name that occurs in several files is prefixed with its file's."""
    found = [(file, tensor) for file in files for tensor in _header(file)]
    counts = Counter(tensor.name for _, tensor in found)
    tensors = []
    for file, tensor in found:
        if counts[tensor.name] > 1:
            tensor = tensor._replace(name=f"{file.relative_to(root)}/{tensor.name}")
        tensors.append(tensor)
    return tensors


def trained_bytes(tensors: Iterable[Named]) -> int:
    return sum(
        math.prod(each.shape) * DTYPES[each.dtype].size_bytes for each in tensors if each.trained
    )


def indexed_files(index: Path) -> list[Path]:
    document = parse_json(read_text(index), "it")
    places = document.get("weight_map") if isinstance(document, dict) else None
    if not isinstance(places, dict):
        raise UsageError("it has no weight_map")
    names = sorted({str(place) for place in places.values()})
    return [index.parent / os.path.basename(name) for name in names]


def dcp_tensors(folder: Path) -> list[Named]:
    """List a DCP folder's tensors. They include the optimizer's, so none counts as trained."""
    path = folder / dcp_metadata.METADATA
    if path.stat().st_size > GIB:
        raise UsageError(f"its {path.name} is past the limit of {format_size(GIB)}")
    entries = dcp_metadata.tensors_in(path.read_bytes(), dtype_name)
    return [_checked(Named(*entry, trained=False)) for entry in entries]


def _header(path: Path) -> list[Named]:
    with path.open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
        fits = 0 < length <= min(_MAX_HEADER_BYTES, path.stat().st_size - 8)
        text = file.read(length) if fits else b""
    try:
        entries = json.loads(text)
        entries.pop("__metadata__", None)
        typed = [(name, *_type_and_shape(entry)) for name, entry in entries.items()]
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        raise UsageError(
            f"{path.name} has no safetensors header; it may be cut off, or a Git LFS pointer"
        ) from None
    return [
        _checked(Named(name, dtype, shape, "float" in dtype and not _BUFFER.search(name)))
        for name, dtype, shape in typed
    ]


def _type_and_shape(entry: dict[str, Any]) -> tuple[str, tuple[int, ...]]:
    """Take a type that we lack, such as a 4-bit float, as the bytes that hold it."""
    shape = tuple(entry["shape"])
    with suppress(UsageError):
        return dtype_name(entry["dtype"]), shape
    start, end = entry["data_offsets"]
    rows = shape[0] if len(shape) > 1 and shape[0] and (end - start) % shape[0] == 0 else 1
    return "uint8", (rows, (end - start) // rows)


def _checked(tensor: Named) -> Named:
    sizes_are_valid = all(type(size) is int and 0 <= size < 2**48 for size in tensor.shape)
    if len(tensor.shape) > 32 or not sizes_are_valid:
        raise UsageError(f"the tensor {tensor.name} has no valid shape")
    return tensor._replace(name=tensor.name.encode(errors="replace").decode())
