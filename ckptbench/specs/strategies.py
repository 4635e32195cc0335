"""The strategies, each of which decides when the trainer waits for a save."""

from dataclasses import dataclass


@dataclass(frozen=True)
class StrategySpec:
    name: str
    entry: str
    """Its class, as `module:name`."""
    blocks: bool = False
    """The trainer waits until the checkpoint is committed."""
    snapshots: bool = False
    """The state is copied into host memory, and that copy is written."""
    overlaps: bool = False
    """The trainer goes on while the copy is made, and waits only before it changes the state."""
    stages: bool = False
    """The files go through a folder on the rank's host, on their way out and back."""
    needs_process: bool = False
    """Another process writes the copy."""


_PACKAGE = "ckptbench.rank.strategies"
SYNC = StrategySpec("sync", f"{_PACKAGE}.blocking:BlockingStrategy", blocks=True)
ASYNC = StrategySpec("async", f"{_PACKAGE}.threaded:ThreadStrategy", snapshots=True)
ASYNC_PROCESS = StrategySpec(
    "async-process", f"{_PACKAGE}.process:ProcessStrategy", snapshots=True, needs_process=True
)
ASYNC_OVERLAP = StrategySpec(
    "async-overlap", f"{_PACKAGE}.threaded:OverlapStrategy", snapshots=True, overlaps=True
)
STAGED = StrategySpec("staged", f"{_PACKAGE}.staged:StagedStrategy", stages=True)

STRATEGIES = {each.name: each for each in (SYNC, ASYNC, ASYNC_PROCESS, ASYNC_OVERLAP, STAGED)}
DEFAULT_STRATEGIES = (SYNC.name, ASYNC.name)


def strategy_spec(name: str) -> StrategySpec:
    """Look a strategy up. A later release's result may name one of which nothing is known."""
    return STRATEGIES.get(name) or StrategySpec(name, "")
