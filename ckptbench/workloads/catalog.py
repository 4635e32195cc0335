"""Find a workload by its name or path, and tell its kind."""

import functools
import os
from pathlib import Path
from typing import Any

from msgspec import Struct

from ckptbench.errors import UsageError, unknown_name
from ckptbench.textfile import read_text, read_toml
from ckptbench.workloads import existing
from ckptbench.workloads.dcp_metadata import METADATA
from ckptbench.workloads.existing import SAFETENSORS
from ckptbench.workloads.kinds import FileSizes, Mlperf, Model, Synthetic, Workload
from ckptbench.workloads.llama import Llama
from ckptbench.workloads.mlperf import MlperfWork
from ckptbench.workloads.synthetic import parse_groups
from ckptbench.workloads.tables import read_table
from ckptbench.workloads.tensors import arrange

_PICKLES = (".pt", ".pth", ".bin", ".ckpt", ".pkl")
# A tokenizer and a README beside the tensors do not make it a folder of just any files.
_MOSTLY = 0.9


@functools.cache
def preset_files() -> dict[str, Path]:
    here = Path(__file__).parent
    # A wheel holds the presets inside the package; a checkout holds them at its top.
    folder = next(p for p in (here / "presets", here.parents[1] / "workloads") if p.is_dir())
    return {path.stem: path for path in sorted(folder.glob("*.toml"))}


def load_workload(typed: str) -> Workload:
    """Load a preset or a path. A preset wins over a file of its name; `./name` is the file."""
    preset = preset_files().get(typed.lower().replace("_", "-"))
    path = preset or Path(os.path.expanduser(typed))
    if not os.path.exists(path):
        if "/" in typed or path.suffix.lower() in (".toml", ".json", SAFETENSORS):
            raise UsageError(f"the workload {typed} does not exist; nothing is downloaded")
        raise unknown_name("workload", typed, preset_files())
    try:
        absolute = Path(os.path.abspath(path))
        return _from_folder(absolute) if path.is_dir() else _from_file(absolute)
    except UsageError as error:
        raise UsageError(str(error) if path.name in str(error) else f"{path}: {error}") from None
    except OSError as error:
        raise UsageError(f"cannot read {error.filename or path}: {error.strerror}") from None


def _from_file(path: Path) -> Workload:
    name = path.name.lower()
    stem = path.parent.name if path.stem.lower() in ("config", "model") else path.stem
    if name.endswith((SAFETENSORS, f"{SAFETENSORS}.index.json")):
        indexed = name.endswith(".json")
        files = existing.indexed_files(path) if indexed else [path]
        tensors = existing.safetensors_tensors(files, path.parent)
        return Model(path.parent.name if indexed else stem, "", arrange(tensors), "none")
    if name.endswith(".json"):
        return Model(stem, "", arrange(existing.model_tensors(path)))
    if name == METADATA:
        return _from_folder(path.parent)
    if name.endswith(_PICKLES):
        return FileSizes(stem, "", (path.stat().st_size,))
    return _from_toml(path)


def _from_folder(folder: Path) -> Workload:
    config = folder / "config.json"
    if (folder / METADATA).is_file():
        return Model(folder.name, "", arrange(existing.dcp_tensors(folder)), "none")
    if config.is_file() and '"model_type"' in read_text(config):
        return Model(folder.name, "", arrange(existing.model_tensors(config)))
    sizes = existing.file_sizes(folder)
    if not any(sizes.values()):
        raise UsageError("it holds no data")
    files = [path for path in sizes if path.suffix.lower() == SAFETENSORS]
    others = [
        size for path, size in sizes.items() if path.suffix.lower() not in (SAFETENSORS, ".json")
    ]
    if files and sum(others) <= (1 - _MOSTLY) * sum(sizes.values()):
        return Model(folder.name, "", arrange(existing.safetensors_tensors(files, folder)), "none")
    return FileSizes(folder.name, "", tuple(sizes.values()))


class _WorkloadFile(Struct):
    description: Any = ""
    files: Any = None
    model: Any = None
    mlperf: Any = None


def _from_toml(path: Path) -> Workload:
    given = read_table(read_toml(path), _WorkloadFile)
    heading = path.stem, str(given.description)
    if sum(table is not None for table in (given.files, given.model, given.mlperf)) > 1:
        raise UsageError("it must have only one of [[files]], [model] and [mlperf]")
    if given.model is not None:
        return Model(*heading, arrange(Llama.parse(given.model).tensors()))
    if given.mlperf is not None:
        return Mlperf(*heading, MlperfWork.parse(given.mlperf))
    return Synthetic(*heading, parse_groups(given.files))
