"""Read the outline of a pickle. No module is imported for it, so none of its code can run.

It builds on the standard library's Python unpickler. The one in C lets a few hostile bytes allocate
gigabytes for its memo, or overflow the stack while it hashes nested tuples.
"""

import pickle
from collections.abc import Callable, Iterable
from typing import IO, Any, ClassVar

_MOST_CLASSES = 10_000


class Inert(dict[Any, Any]):
    """Stands for any object. Its items are the object's own items and its attributes."""

    kind: ClassVar[str] = ""
    """The name of the class or function that would have made it."""
    arguments: tuple[Any, ...] = ()
    state: Any = None
    """What it was given in place of attributes."""

    __hash__ = object.__hash__  # type: ignore[assignment]
    __eq__ = object.__eq__
    __repr__ = object.__repr__

    def __new__(cls, *arguments: object, **_: object) -> "Inert":
        made = super().__new__(cls)
        made.arguments = arguments
        return made

    def __init__(self, *_: object, **__: object) -> None:
        return

    def __call__(self, *arguments: object) -> "Inert":
        return Inert(*arguments)

    def __setstate__(self, state: object) -> None:
        if isinstance(state, dict):
            self.update(state)
        else:
            self.state = state

    def append(self, item: object) -> None:
        self[len(self)] = item

    add = append

    def extend(self, items: Iterable[object]) -> None:
        self.update(enumerate(items, len(self)))


class Reference(Inert):
    """A persistent id, by which `torch.save` refers to a storage."""


class _Tuple(tuple[Any, ...]):
    """Hashing or printing a tuple of nested tuples could take for ever."""

    __hash__ = object.__hash__
    __repr__ = object.__repr__


def _making_own_tuple(load: Callable[[Any], None]) -> Callable[[Any], None]:
    def load_own_tuple(unpickler: Any) -> None:
        load(unpickler)
        unpickler.stack[-1] = _Tuple(unpickler.stack[-1])

    return load_own_tuple


_Base: Any = pickle._Unpickler


class _Outliner(_Base):  # type: ignore[misc]
    dispatch: ClassVar[dict[int, Callable[[Any], None]]] = {
        **_Base.dispatch,
        **{
            code: _making_own_tuple(_Base.dispatch[code])
            for code in pickle.TUPLE + pickle.TUPLE1 + pickle.TUPLE2 + pickle.TUPLE3
        },
        pickle.BYTEARRAY8[0]: _Base.load_binbytes8,  # Its own would allocate before it reads.
    }

    def __init__(self, file: IO[bytes], references: list[Reference]) -> None:
        super().__init__(file, encoding="latin-1")
        self._classes: dict[str, type[Inert]] = {}
        self._references = references

    def find_class(self, module: str, name: str) -> type[Inert]:
        if name not in self._classes and len(self._classes) < _MOST_CLASSES:
            self._classes[name] = type("Inert", (Inert,), {"kind": name})
        return self._classes.get(name, Inert)

    def persistent_load(self, reference: Any) -> Reference | type[Inert]:
        if reference[0] == "module":  # The old format refers to a module's class so.
            return Inert
        self._references.append(Reference(*reference))
        return self._references[-1]


def outline(file: IO[bytes], references: list[Reference] | None = None) -> Any:
    """Load one pickle, and add its persistent ids to a list. A damaged one may raise anything."""
    return _Outliner(file, [] if references is None else references).load()
