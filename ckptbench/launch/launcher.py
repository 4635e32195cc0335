"""The launcher protocol: where ranks run, and who restarts them."""

from abc import ABC, abstractmethod
from contextlib import AbstractContextManager
from typing import Self

from ckptbench.launch.fleet import Fleet


class Launcher(ABC):
    """It lasts as long as the command."""

    size: int | None = None
    """The ranks of the job, where an outside launcher has fixed them."""
    restarts_left = 0
    """Above zero, an exit with an error makes the outside launcher start the command again."""
    restarted = False
    """Whether it may have done so."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        return

    @abstractmethod
    def fleet(self, ranks: int | None) -> AbstractContextManager[Fleet]:
        """Agents for that many ranks or fewer, as new as can be. `None` leaves it to the hosts."""

    def job_names(self) -> set[str]:
        """Two attempts that share any of these are attempts of one job."""
        return set()

    def finish(self, exit_code: int, error: str | None) -> None:
        """The result has been saved, so the job's other processes may end."""
        return
