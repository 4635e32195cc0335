"""Find an engine by name."""

from ckptbench.backends.store import Store
from ckptbench.engines.base import Engine
from ckptbench.engines.native import NativeEngine
from ckptbench.state.state import State

_ENGINES: dict[str, type[Engine]] = {"native": NativeEngine}


def open_engine(name: str, store: Store, state: State) -> Engine:
    return _ENGINES[name](store, state)
