"""DCP's `.metadata` is a pickle. Read it through an allow-list, so that it can run no code."""

import io
import pickle
from collections.abc import Callable
from typing import Any

from ckptbench.errors import DataError, UsageError
from ckptbench.workloads.dtypes import DTYPES
from ckptbench.workloads.pickles import Outline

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


def load_metadata(data: bytes) -> Any:
    """Unpickle DCP's own objects. Raises whatever a damaged pickle does."""
    return _Guarded(io.BytesIO(data)).load()


def tensors_in(
    data: bytes, dtype_of: Callable[[str], str]
) -> list[tuple[str, str, tuple[int, ...]]]:
    """List each tensor's name, type and whole shape."""
    try:
        entries = Outline(io.BytesIO(data)).load().state["state_dict_metadata"]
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


def file_ends(data: bytes) -> dict[str, int]:
    """Give the least size of each file that it names."""
    ends: dict[str, int] = {}
    try:
        for stored in Outline(io.BytesIO(data)).load().state["storage_data"].values():
            name, end = str(stored.state["relative_path"]), stored.state["offset"]
            ends[name] = max(ends.get(name, 0), end + stored.state["length"])
    except Exception:
        raise DataError(f"DCP's {METADATA} cannot be read; it may be cut off") from None
    return ends
