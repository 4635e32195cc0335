"""Find an engine by name. A framework is imported only when its engine is used."""

import pkgutil

from ckptbench.backends.store import Store
from ckptbench.engines.base import Engine, Role
from ckptbench.planning.config import ENGINE_CLASSES


def open_engine(store: Store, role: Role) -> Engine:
    kind: type[Engine] = pkgutil.resolve_name(ENGINE_CLASSES[role.config.engine])
    return kind(store, role)
