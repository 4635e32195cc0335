"""The launcher protocol: where ranks run, and who restarts them."""

from abc import ABC, abstractmethod
from contextlib import AbstractContextManager
from typing import Self

from ckptbench.launch.fleet import Fleet
from ckptbench.planning.secrets import Secrets


class Launcher(ABC):
    """Provides the agents that run a command's ranks, for as long as the command lasts."""

    size: int | None = None
    """The ranks of the allocation, where an outside launcher has fixed them."""
    restarts_left = 0
    """Above zero, an exit with an error makes the outside launcher start the command again."""
    restarted = False
    """Whether the outside launcher may have started the command again."""

    def __init__(self, secrets: Secrets | None = None) -> None:
        self.secrets = secrets or Secrets()
        """The command's secrets, which reach each agent apart from the coordinator's orders."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        return

    @abstractmethod
    def fleet(self, ranks: int | None) -> AbstractContextManager[Fleet]:
        """Provide agents for that many ranks or fewer. `None` leaves the number to the hosts."""

    def job_names(self) -> set[str]:
        """Name this allocation. Two attempts that share any of the names belong to one."""
        return set()

    def finish(self, exit_code: int, error: str | None) -> None:
        """Let the allocation's other processes end, now that the result is saved."""
        return
