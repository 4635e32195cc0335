"""Find a workload by its name or path, and tell its kind."""

import functools
import os
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from msgspec import Struct

from ckptbench.errors import UsageError, unknown_name
from ckptbench.textfile import parse_json, read_text, read_toml
from ckptbench.units import GIB
from ckptbench.workloads import existing
from ckptbench.workloads.configs import ModelConfig
from ckptbench.workloads.dcp_metadata import METADATA
from ckptbench.workloads.dlio import read_dlio
from ckptbench.workloads.existing import SAFETENSORS
from ckptbench.workloads.folders import one_file, read_folder
from ckptbench.workloads.kinds import Mlperf, Model, Origin, Synthetic, Workload
from ckptbench.workloads.llama import Llama
from ckptbench.workloads.mlperf import MlperfWork, is_mlperf_preset
from ckptbench.workloads.recording import OF_THE_BASE, base_model_of, is_result, read_recording
from ckptbench.workloads.synthetic import parse_groups
from ckptbench.workloads.tables import read_table
from ckptbench.workloads.tensors import arrange

_SCRIPTS = (".py", ".sh", ".ipynb")
_TABLE = re.compile(r"^\s*\[+\s*(files|model|mlperf)\s*\]", re.I | re.M)


@functools.cache
def preset_files() -> dict[str, Path]:
    here = Path(__file__).parent
    # A wheel holds the presets inside the package; a checkout holds them at its top.
    folder = next(
        path for path in (here / "presets", here.parents[1] / "workloads") if path.is_dir()
    )
    return {path.stem: path for path in sorted(folder.glob("*.toml"))}


def load_workload(typed: str, *, as_model: bool = False, read_as: str | None = None) -> Workload:
    """Load a preset or a path. A preset wins over a file of its name; `./name` is the file."""
    preset = preset_files().get(typed.lower().replace("_", "-"))
    path = preset or Path(os.path.expanduser(typed))
    if typed.endswith(OF_THE_BASE) and not os.path.exists(path):
        return base_model_of(load_workload(typed.removesuffix(OF_THE_BASE)))
    if not os.path.exists(path):
        if "/" in typed or path.suffix.lower() in (".toml", ".json", ".yaml", SAFETENSORS):
            raise UsageError(f"the workload {typed} does not exist; nothing is downloaded")
        raise unknown_name("workload", typed, preset_files())
    try:
        absolute = Path(os.path.abspath(path))
        if path.is_dir():
            return read_folder(absolute, as_model=as_model, read_as=read_as)
        return _from_file(absolute, as_model=as_model)
    except UsageError as error:
        raise UsageError(str(error) if path.name in str(error) else f"{path}: {error}") from None
    except OSError as error:
        raise UsageError(f"cannot read {error.filename or path}: {error.strerror}") from None


def _from_file(path: Path, *, as_model: bool) -> Workload:
    name = path.name.lower()
    stem = path.parent.name if path.stem.lower() in ("config", "model") else path.stem
    if name.endswith((SAFETENSORS, f"{SAFETENSORS}.index.json")):
        indexed = name.endswith(".json")
        files = existing.indexed_files(path) if indexed else [path]
        tensors = arrange(existing.safetensors_tensors(files, path.parent))
        origin = Origin("weights, by their headers", sum(file.stat().st_size for file in files))
        return Model(path.parent.name if indexed else stem, "", tensors, "none", origin=origin)
    if name.endswith(".json"):
        document = parse_json(read_text(path, GIB), "it")
        if is_result(document):
            return read_recording(document, path.stem)
        return ModelConfig(path).model(stem, Origin("a model, from its config alone"))
    if name == METADATA:
        return read_folder(path.parent, as_model=as_model)
    if name.endswith((".yaml", ".yml")):
        presets = (load_workload(each) for each in preset_files() if is_mlperf_preset(each))
        return read_dlio(path, (each.work for each in presets if isinstance(each, Mlperf)))
    if name.endswith(_SCRIPTS):
        raise UsageError(
            "it is a script, and no checkpoint; to measure its save and load, give it as --engine"
        )
    if name.endswith(".toml") or not path.is_file() or _has_our_tables(path):
        return _from_toml(path)
    return one_file(path, stem)


def _has_our_tables(path: Path) -> bool:
    """Tell a workload file by its tables, since it may have any name."""
    with suppress(UsageError):
        if _TABLE.search(read_text(path)):
            return True
        return bool({"files", "model", "mlperf"} & {key.lower() for key in read_toml(path)})
    return False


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
