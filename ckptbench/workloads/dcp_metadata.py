"""DCP's `.metadata` is a pickle. Read it through an allow-list, so that it can run no code."""

import io
import operator
import pickle
from collections.abc import Callable
from typing import Any

from ckptbench.errors import UsageError
from ckptbench.workloads.dtypes import DTYPES
from ckptbench.workloads.pickles import Inert, outline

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
        entries = outline(io.BytesIO(data))["state_dict_metadata"]
        return [
            (name, dtype_of(dtype_in(entry)), sizes_in(entry["size"]))
            for name, entry in entries.items()
            if "size" in entry and isinstance(name, str)
        ]
    except UsageError:
        raise
    except Exception as error:
        raise UsageError(f"its {METADATA} is damaged, or not DCP's: {error}") from None


def dtype_in(tensor: Inert) -> str:
    """Name the element type of a `TensorStorageMetadata`."""
    properties = tensor["properties"]
    name: str = (properties["dtype"] if properties else properties.state[0]).kind
    return name


def sizes_in(size: Inert) -> tuple[int, ...]:
    """Read a `torch.Size`."""
    return tuple(map(operator.index, size.arguments[0]))
