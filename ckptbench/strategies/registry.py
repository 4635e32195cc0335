"""Find a strategy by name."""

from ckptbench.engines.base import Engine
from ckptbench.strategies.base import Strategy
from ckptbench.strategies.blocking import Blocking
from ckptbench.strategies.threaded import Threaded

_STRATEGIES: dict[str, type[Strategy]] = {"sync": Blocking, "async": Threaded}


def open_strategy(name: str, engine: Engine) -> Strategy:
    return _STRATEGIES[name](engine)
