"""Find a strategy by name."""

from ckptbench.strategies.base import Means, Strategy
from ckptbench.strategies.blocking import Blocking
from ckptbench.strategies.delegated import Delegated
from ckptbench.strategies.process import InProcess
from ckptbench.strategies.staged import Staged
from ckptbench.strategies.threaded import Overlapped, Threaded

_STRATEGIES: dict[str, type[Strategy]] = {
    "sync": Blocking,
    "async": Threaded,
    "async-process": InProcess,
    "async-overlap": Overlapped,
    "staged": Staged,
}


def open_strategy(means: Means) -> Strategy:
    name = means.engine.role.config.strategy
    return (Delegated if name in means.engine.own_strategies else _STRATEGIES[name])(means)
