"""A Hugging Face `config.json` as a model, and the type of its weights where it names none."""

import math
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from ckptbench.errors import UsageError
from ckptbench.textfile import parse_json, read_text
from ckptbench.workloads import existing
from ckptbench.workloads.kinds import Model, Origin
from ckptbench.workloads.tensors import Named, arrange, resized

CONFIG = "config.json"


class ModelConfig:
    def __init__(self, path: Path) -> None:
        document = parse_json(read_text(path), "it")
        if not isinstance(document, dict) or "model_type" not in document:
            raise UsageError("it has no model_type, so it is no Hugging Face config.json")
        parts = [each for each in (document, document.get("text_config")) if isinstance(each, dict)]
        self._path = path
        self._names_a_type = any(each.get("dtype") or each.get("torch_dtype") for each in parts)
        self.is_quantized = any(each.get("quantization_config") for each in parts)

    @classmethod
    def in_folder(cls, folder: Path) -> "ModelConfig | None":
        """Read a folder's config, unless it has none, or one of another kind."""
        with suppress(UsageError):
            return cls(folder / CONFIG)
        return None

    def model(self, name: str, origin: Origin, stored: Sequence[Named] = ()) -> Model:
        """Build the model. If the config names no type, the `stored` weights give theirs."""
        tensors = arrange(existing.model_tensors(self._path))
        if self.is_quantized:
            origin = origin._replace(read_as=f"{origin.read_as}, without its quantization")
        if self._names_a_type:
            return Model(name, "", tensors, origin=origin)
        if (dtype := _main_dtype(stored)) in ("bfloat16", "float16", "float32"):
            return Model(name, "", resized(tensors, 1, dtype), origin=origin)
        if self.is_quantized:  # Such a model was trained in 16 bits.
            tensors = resized(tensors, 1, "bfloat16")
            return Model(name, "", tensors, assumed_dtype="bfloat16", origin=origin)
        return Model(name, "", tensors, assumed_dtype="float32", origin=origin)


def _main_dtype(tensors: Sequence[Named]) -> str | None:
    elements: Counter[str] = Counter()
    for each in tensors:
        elements[each.dtype] += math.prod(each.shape) if each.trained else 0
    used = [dtype for dtype, count in elements.items() if count]
    return max(used, key=elements.__getitem__, default=None)
