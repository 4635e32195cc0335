"""Read the outline of a pickle. No module is imported for it, so none of its code can run."""

import io
import pickle
import re
from typing import IO, Any

from ckptbench.errors import CkptbenchError

LEGACY_TORCH = re.compile(
    rb"\x80[\x02-\x05](\x95.{8})?\x8a\x0a"
    + re.escape(0x1950A86A20F9469CFC6C.to_bytes(10, "little")),
    re.S,
)
"""How `torch.save` began a file before torch 1.6, and still does with its zip format turned off."""

_COUNT_BYTES = 8
_ITEM_BYTES = {
    **dict.fromkeys(("Untyped", "Byte", "Char", "Bool", "QUInt8", "QInt8"), 1),
    **dict.fromkeys(("Short", "Half", "BFloat16"), 2),
    **dict.fromkeys(("Int", "Float", "QInt32"), 4),
    **dict.fromkeys(("Long", "Double", "ComplexFloat"), 8),
    "ComplexDouble": 16,
}


class _Inert:
    """Stands for any class or function, and only remembers the state that it was given."""

    state: Any = None

    def __init__(self, *_: object, **__: object) -> None:
        return

    def __setstate__(self, state: object) -> None:
        self.state = state

    def __setitem__(self, key: object, value: object) -> None:
        return

    def extend(self, items: object) -> None:
        return


class Outline(pickle.Unpickler):
    """Gives torch's types by their names, and an inert object for all else."""

    def find_class(self, module: str, name: str) -> Any:
        if module == "torch":
            return tuple if name == "Size" else name
        return dict if module == "collections" else _Inert


class _Storages(pickle.Unpickler):
    """Notes the bytes of each storage that a `torch.save` pickle refers to."""

    def __init__(self, file: IO[bytes], sizes: dict[str, int]) -> None:
        super().__init__(file, encoding="latin-1")
        self._sizes = sizes

    def find_class(self, module: str, name: str) -> Any:
        is_storage = module.startswith("torch") and name.endswith("Storage")
        return name.removesuffix("Storage") if is_storage else _Inert

    def persistent_load(self, reference: Any) -> Any:
        if reference[0] != "storage":
            return _Inert
        _, kind, key, _, items, *_ = reference
        self._sizes[key] = _ITEM_BYTES[kind] * int(items)
        return _Inert()


def legacy_torch_end(file: IO[bytes]) -> int | None:
    """Find the least size of such a file: five pickles, and then each storage with its length.

    Returns `None` if its pickles hold something that cannot be followed.
    """
    sizes: dict[str, int] = {}
    try:
        *_, keys = [_Storages(file, sizes).load() for _ in range(5)]
        return file.tell() + sum(_COUNT_BYTES + sizes[key] for key in keys)
    except CkptbenchError:
        raise
    except Exception as error:
        is_cut = isinstance(error, EOFError) or "truncated" in str(error)
        return file.seek(0, io.SEEK_END) + 1 if is_cut else None
