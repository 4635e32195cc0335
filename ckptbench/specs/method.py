"""The settings that say how a job saves: its engine, its strategy and its device."""

from dataclasses import dataclass
from functools import partial
from typing import Annotated

from ckptbench.options.option import Option
from ckptbench.options.values import (
    FLAG,
    Kind,
    choice,
    text,
)
from ckptbench.specs.engines import ENGINES, EngineSpec, engine_spec
from ckptbench.specs.strategies import STRATEGIES, StrategySpec, strategy_spec

_Training = partial(Option, group="Ranks and method")


def _engine_name(typed: str) -> str:
    """A built-in name takes any letter case. Anything else names a user's code, as it is typed."""
    name = text("NAME").parse(typed)
    return name.lower() if name.lower() in ENGINES else str(name)


@dataclass(frozen=True, kw_only=True)
class Method:
    """Where the state lives, what writes it, and when the trainer waits."""

    device: Annotated[
        str,
        _Training(
            choice("auto", "cpu", "cuda"),
            "The device that holds the tensors: auto (default), cpu or cuda.",
            effect="defines",
            of_reader=True,
        ),
    ] = "auto"
    engine: Annotated[
        str,
        _Training(
            Kind("NAME|FILE", _engine_name),
            f"{', '.join(ENGINES)}, or your own FILE.py or module. Default: native.",
            sweep=True,
            effect="defines",
        ),
    ] = "native"
    strategy: Annotated[
        str,
        _Training(
            choice(*STRATEGIES),
            f"{', '.join(STRATEGIES)}. Default: sync,async.",
            sweep=True,
            effect="defines",
        ),
    ] = "sync"
    sync_in_stall: Annotated[
        bool,
        _Training(
            FLAG,
            "Count fsync as part of the stall, as in a job that calls it after its framework's "
            "save.",
            effect="defines",
            negatable=True,
        ),
    ] = False
    gather: Annotated[
        bool,
        _Training(
            FLAG,
            "Let Trainer or Lightning first gather the state from all ranks, as under FSDP.",
            effect="defines",
            negatable=True,
        ),
    ] = False
    staging_dir: Annotated[
        str | None,
        _Training(
            text("FOLDER"),
            "The local folder that the staged strategy writes to first. Default: the temporary "
            "folder.",
        ),
    ] = None

    @property
    def engine_spec(self) -> EngineSpec:
        return engine_spec(self.engine)

    @property
    def strategy_spec(self) -> StrategySpec:
        return strategy_spec(self.strategy)

    @property
    def delegates(self) -> bool:
        """Whether the engine's framework may carry the strategy out by itself."""
        return self.strategy_spec in self.engine_spec.own_strategies

    @property
    def wants_nccl(self) -> bool:
        return self.engine_spec.wants_nccl or self.gather

    @property
    def syncs(self) -> bool:
        """Whether the job's own save includes the sync. Otherwise only ours follows it."""
        return self.engine_spec.syncs or self.sync_in_stall

    @property
    def stalls_until_durable(self) -> bool:
        return self.strategy_spec.blocks and self.syncs
