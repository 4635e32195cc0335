"""Tell what a user's folder holds. What is on disk decides, and a config only helps."""

import re
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from ckptbench.errors import UsageError
from ckptbench.textfile import parse_json, read_text
from ckptbench.units import MIB, counted
from ckptbench.workloads import existing, filenames
from ckptbench.workloads.dcp_metadata import METADATA
from ckptbench.workloads.existing import SAFETENSORS
from ckptbench.workloads.kinds import FileSizes, Model, Origin, Workload
from ckptbench.workloads.tensors import Named, arrange

# A tokenizer and a README beside the tensors do not make it a folder of just any files.
_MOSTLY = 0.9
# A published model often comes in several formats.
_OTHER_FORMATS = re.compile(
    r"\.(h5|msgpack|onnx(_data)?|ot|tflite|gguf)$|^(original|onnx|openvino|coreml)/|"
    r"^(pytorch_model|consolidated)[^/]*$|tokenizer|vocab|merges|\.(json|md|txt|model|png|jpg)$",
    re.I,
)
_PICKLED_WEIGHTS = re.compile(r"pytorch_model[^/]*\.bin", re.I)


def read_folder(folder: Path, *, as_model: bool) -> Workload:
    """With `as_model` the user has asked for a layout or the like, which only tensors can take."""
    found = _Folder(folder)
    if as_model and not (folder / METADATA).is_file():
        with suppress(UsageError):
            if found.config:
                return found.model_of_config(
                    "a model, from its config.json, since an option for models was given"
                )
    steps = filenames.steps_among(found.sizes)
    if len(steps) < 2:
        return found.workload(as_model=as_model)
    newest = folder / steps[-1]
    inner = read_folder(newest, as_model=as_model) if newest.is_dir() else one_file(newest)
    assert inner.origin
    read_as = f"a folder of several steps ({len(steps):,}). Its newest, {steps[-1]}, is "
    origin = inner.origin._replace(read_as=read_as + inner.origin.read_as)
    return replace(inner, name=folder.name, origin=origin)


def one_file(path: Path, name: str | None = None) -> Workload:
    if not (size_bytes := path.stat().st_size):
        raise UsageError("it holds no data")
    origin = Origin("one file of that size, which one rank writes", size_bytes)
    return FileSizes(name or path.stem, "", (size_bytes,), origin=origin)


class _Folder:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        sizes = existing.file_sizes(folder)
        self.sizes = {str(path.relative_to(folder)): size for path, size in sizes.items()}
        self._total_bytes = sum(sizes.values())
        self._safetensors = [name for name in self.sizes if name.lower().endswith(SAFETENSORS)]
        self.config = _config_in(folder)
        self.is_quantized = bool(self.config.get("quantization_config"))

    def workload(self, *, as_model: bool) -> Workload:
        if (self._folder / METADATA).is_file():
            return self._of_dcp(as_model=as_model)
        if not self._total_bytes:
            raise UsageError("it holds no data")
        weights = self._weights()
        rest = (n for n in self.sizes if n not in weights and not _OTHER_FORMATS.search(n))
        rest_bytes = sum(self.sizes[name] for name in rest)
        is_training = any(map(filenames.is_training_state, self.sizes))
        if self.config and not weights and not is_training and self._holds_no_weights():
            return self.model_of_config("a model, from its config.json alone")
        only_weights = rest_bytes <= (1 - _MOSTLY) * self._total_bytes
        if weights and only_weights and (as_model or not is_training):
            return self._of_weights(weights)
        return self._replayed()

    def model_of_config(self, read_as: str) -> Model:
        return self._model(self._built(), "adam", read_as)

    def _of_dcp(self, *, as_model: bool) -> Workload:
        """Its tensors can be divided anew, but they must account for the folder."""
        tensors = existing.dcp_tensors(self._folder)
        model = self._model(tensors, "none", "a DCP checkpoint, by the tensors in its metadata")
        planned_bytes = sum(tensor.size_bytes for tensor in model.tensors)
        return (
            model
            if as_model or planned_bytes >= _MOSTLY * self._total_bytes - MIB
            else self._replayed()
        )

    def _of_weights(self, weights: list[str]) -> Workload:
        paths = [self._folder / name for name in weights]
        has_headers = weights[0] in self._safetensors
        stored = existing.safetensors_tensors(paths, self._folder) if has_headers else []
        stored_bytes = existing.trained_bytes(stored) or sum(self.sizes[name] for name in weights)
        why = "quantized weights" if self.is_quantized else "weights"
        if self.config and not self.is_quantized:
            try:
                built = self._built()
            except UsageError as error:
                why = f"weights whose config.json cannot be used ({error})"
            else:
                slack = 0.05 if has_headers else 0.12  # A pickle's size includes its buffers.
                if abs(existing.trained_bytes(built) - stored_bytes) <= slack * stored_bytes:
                    return self._model(
                        built, "adam", "a model, whose weights match its config.json"
                    )
                why = "weights that do not match their config.json"
        if not has_headers:
            return self._replayed()
        return self._model(stored, "none", f"{why}, by their safetensors headers")

    def _replayed(self) -> Workload:
        files = counted(len(self.sizes), "file")
        writers = filenames.writers_of(list(self.sizes))
        if not writers:
            read_as = f"{files}, with their real sizes"
        else:
            where = "on the rank in its name, or else on rank 0" if any(writers) else "on rank 0"
            read_as = f"a training checkpoint of {files}, each with its real size and {where}"
        origin = Origin(read_as, self._total_bytes)
        return FileSizes(self._folder.name, "", tuple(self.sizes.values()), writers, origin=origin)

    def _weights(self) -> list[str]:
        """Pick one format of the weights, where a model comes in several."""
        own = [name for name in self._safetensors if not _OTHER_FORMATS.search(name)]
        pickled = [name for name in self.sizes if _PICKLED_WEIGHTS.fullmatch(name)]
        return (own if self.config else []) or self._safetensors or pickled

    def _holds_no_weights(self) -> bool:
        """Tell whether there is only what goes with a config, such as a tokenizer or code."""
        return not any(
            filenames.is_tensor_file(name) or (size > MIB and not _OTHER_FORMATS.search(name))
            for name, size in self.sizes.items()
        )

    def _built(self) -> list[Named]:
        return existing.model_tensors(self._folder / "config.json")

    def _model(self, tensors: list[Named], optimizer: str, read_as: str) -> Model:
        origin = Origin(read_as, None if self._holds_no_weights() else self._total_bytes)
        return Model(self._folder.name, "", arrange(tensors), optimizer, origin=origin)


def _config_in(folder: Path) -> dict[str, object]:
    """Read a folder's Hugging Face config. Empty if it has none, or one of another kind."""
    with suppress(UsageError):
        document = parse_json(read_text(folder / "config.json"), "config.json")
        if isinstance(document, dict) and "model_type" in document:
            return document
    return {}
