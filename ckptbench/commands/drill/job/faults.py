"""Which faults a drill of a job tries, and what it refuses before the start."""

import os
import shlex
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ckptbench.errors import CkptbenchError, UsageError
from ckptbench.options.option import option_name
from ckptbench.planning.request import Request
from ckptbench.specs.drill import EVERY, GRACE_S, KUBERNETES, LAST_FILE, NOTHING, POWER_CUT, SLURM

PLACEHOLDER, LOCAL = "{folder}", "{local}"
_CHOICES = ("fault", "when", "crash_rank", "crash_host", "crash_at", "crash_point", "grace_s")
_SETTINGS = ("hang_timeout_s", "allow", "scheduler", "resume_command", "time_limit_s")
_REACH = ("backend", "endpoint_url")


class SkippedError(CkptbenchError):
    """A fault cannot be tried on this job or this storage."""


class PlannedFault(NamedTuple):
    fault: str
    when: str
    rank: int | None = None
    """With none, the fault hits the whole job."""
    first_step: int = 0
    grace_s: float = GRACE_S
    scheduler: str = SLURM
    host: int | None = None
    point: str | None = None
    """Under `--when every`, the one crash point to try."""
    is_optional: bool = False
    """It is of the default list, and is left out without a word where it cannot apply."""
    awaits_more_digits: bool = False

    @property
    def folder_name(self) -> str:
        return "-".join(map(str, filter(None, (self.fault, self.when, self.first_step))))


class JobCommand(NamedTuple):
    first: Sequence[str]
    again: Sequence[str]
    """The one that restarts the job."""

    @classmethod
    def of(cls, words: Sequence[str], request: Request) -> "JobCommand":
        try:
            again = shlex.split(request.settings.get("resume_command", "")) or words
        except ValueError as error:
            raise UsageError(f"--resume-command: {str(error).lower()}") from None
        for name, own in (("the command", words), ("--resume-command", again)):
            if not any(PLACEHOLDER in word for word in own):
                raise UsageError(
                    f"{name} has no {PLACEHOLDER}. Put that where the job's checkpoints go, as in "
                    f"--output {PLACEHOLDER}, so that the drill cannot harm your real ones"
                )
        return cls(words, again)

    @property
    def text(self) -> str:
        return " ".join([*self.first, *self.again])

    def words_for(self, folder: str, local: str, is_restart: bool) -> list[str]:
        words = self.again if is_restart else self.first
        return [word.replace(PLACEHOLDER, folder).replace(LOCAL, local) for word in words]


def planned_faults(request: Request) -> list[PlannedFault]:
    given = request.settings
    if unused := [field for field in given if field not in (*_CHOICES, *_SETTINGS, *_REACH)]:
        raise UsageError(
            f"--{option_name(unused[0])} sets up ckptbench's own training loop; your job decides "
            "that for itself"
        )
    scheduler = given.get(
        "scheduler", KUBERNETES if "KUBERNETES_SERVICE_HOST" in os.environ else SLURM
    )
    if not given.keys() & set(_CHOICES):
        return _default_list(scheduler)
    fault = given.get("fault", "preempt" if "grace_s" in given else "kill")
    usual_when = EVERY if "crash_point" in given else "after-save" if fault == POWER_CUT else "step"
    when = given.get("when", usual_when)
    _check_choices(given, fault, when)
    plan = PlannedFault(
        given.get("fault", EVERY) if when == EVERY else fault,
        when,
        given.get("crash_rank"),
        grace_s=given.get("grace_s", GRACE_S),
        scheduler=scheduler,
        host=given.get("crash_host"),
        point=given.get("crash_point"),
    )
    return [plan._replace(first_step=step) for step in given.get("crash_at", (0,))]


def _default_list(scheduler: str) -> list[PlannedFault]:
    in_a_save = ("save-start", "mid-save", "before-commit")
    return [
        PlannedFault("kill", "step", awaits_more_digits=True),
        *(PlannedFault("kill", when) for when in in_a_save),
        PlannedFault("kill", LAST_FILE, is_optional=True),
        *(PlannedFault("kill", when) for when in ("background", "delete")),
        PlannedFault(POWER_CUT, "after-save"),
        PlannedFault("preempt", "step", scheduler=scheduler, is_optional=True),
    ]


def _check_choices(given: Mapping[str, object], fault: str, when: str) -> None:
    victims = [
        f"--{option_name(field)}" for field in ("crash_rank", "crash_host") if field in given
    ]
    if fault == "hang":
        raise UsageError(
            "--fault hang would only wait out your job's own timeout; --fault kill with "
            "--crash-rank shows what follows it"
        )
    if "grace_s" in given and fault != "preempt":
        raise UsageError("--grace is the notice of --fault preempt, and no other fault gives one")
    if victims and fault in ("preempt", POWER_CUT):
        raise UsageError(f"--fault {fault} reaches all ranks, so it takes no {victims[0]}")
    if "crash_host" in given and (victims[1:] or fault != "kill"):
        raise UsageError("--crash-host kills a whole host, so it takes no --crash-rank or --fault")
    if "crash_point" in given and when != EVERY:
        raise UsageError(f"--crash-point is one of those of --when {EVERY}")
    faults = ("kill", POWER_CUT) if when == EVERY else ("kill",)
    if when in (EVERY, LAST_FILE) and (victims or fault not in faults):
        raise UsageError(
            f"--when {when} picks its own ranks, and tries only {' and '.join(faults)}"
        )


def allowed_kinds(request: Request) -> tuple[str, ...] | None:
    """Gives `None` if the user has not chosen."""
    allowed: tuple[str, ...] | None = request.settings.get("allow")
    if allowed and NOTHING in allowed and len(set(allowed)) > 1:
        raise UsageError(f"--allow {NOTHING} takes no other kind beside it")
    return allowed
