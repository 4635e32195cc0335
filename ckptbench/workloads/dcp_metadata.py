"""DCP's `.metadata` is a pickle. Read it through an allow-list, so that it can run no code."""

import io
import pickle
from collections.abc import Callable
from typing import Any

from ckptbench.errors import UsageError
from ckptbench.workloads.dtypes import DTYPES

METADATA = ".metadata"

_DCP = "torch.distributed.checkpoint"
_ALLOWED = {
    f"{_DCP}.metadata": {
        "BytesStorageMetadata",
        "ChunkStorageMetadata",
        "Metadata",
        "MetadataIndex",
        "StorageMeta",
        "TensorProperties",
        "TensorStorageMetadata",
        "_MEM_FORMAT_ENCODING",
    },
    f"{_DCP}.filesystem": {"_StorageInfo", "_StoragePrefix"},
    f"{_DCP}.planner": {
        "BytesIOWriteData",
        "SavePlan",
        "TensorWriteData",
        "WriteItem",
        "WriteItemType",
    },
    "torch": {"Size", *DTYPES},
    "torch.serialization": {"_get_layout"},
    "pathlib": {"PosixPath"},
    "pathlib._local": {"PosixPath"},
    "collections": {"OrderedDict"},
}


class _Guarded(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if name not in _ALLOWED.get(module, ()):
            raise pickle.UnpicklingError(f"it names {module}.{name}, which is not allowed")
        return super().find_class(module, name)


class _Inert:
    """Stands for any class, and only remembers what it was given."""

    def __init__(self, *_: object) -> None:
        self.state: Any = None

    def __setstate__(self, state: object) -> None:
        self.state = state


class _Outline(pickle.Unpickler):
    """Imports nothing, so it is safe with any name, and needs no torch."""

    def find_class(self, module: str, name: str) -> Any:
        if module == "torch":
            return tuple if name == "Size" else name
        return dict if module == "collections" else _Inert


def load_metadata(data: bytes) -> Any:
    """Unpickle DCP's own objects. Raises whatever a damaged pickle does."""
    return _Guarded(io.BytesIO(data)).load()


def tensors_in(
    data: bytes, dtype_of: Callable[[str], str]
) -> list[tuple[str, str, tuple[int, ...]]]:
    """List each tensor's name, type and whole shape."""
    try:
        entries = _Outline(io.BytesIO(data)).load().state["state_dict_metadata"]
        states = {name: getattr(entry, "state", None) for name, entry in entries.items()}
        return [
            (str(name), dtype_of(state["properties"].state[0]), tuple(map(int, state["size"])))
            for name, state in states.items()
            if state and "size" in state
        ]
    except UsageError:
        raise
    except Exception as error:
        raise UsageError(f"its {METADATA} is damaged, or not DCP's: {error}") from None
