"""Which faults a drill of a job tries, and what it refuses before the start."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from ckptbench.errors import CkptbenchError, UsageError
from ckptbench.options.option import option_name
from ckptbench.planning.request import Request
from ckptbench.specs.drill import GRACE_S, MOMENTS, NOTHING, POWER_CUT

PLACEHOLDER = "{folder}"
ONE_HOST = "a drill of a job runs on one host, so try the job with one host's ranks"
_SETTINGS = ("fault", "when", "crash_rank", "crash_at", "grace_s", "hang_timeout_s", "allow")
_REACH = ("backend", "endpoint_url")
_HOSTS_OPTION = re.compile(r"--(?:nnodes|num[-_]nodes|num[-_]machines)[= ](?:\d+:)?(\d+)")


class SkippedError(CkptbenchError):
    """A fault cannot be tried on this job or this storage."""


class PlannedFault(NamedTuple):
    fault: str
    when: str
    rank: int | None = None
    """With none, the fault hits the whole job."""
    first_step: int = 0
    grace_s: float = GRACE_S

    @property
    def folder_name(self) -> str:
        return "-".join(map(str, filter(None, (self.fault, self.when, self.first_step))))


def planned_faults(request: Request) -> list[PlannedFault]:
    given = request.settings
    if unused := [field for field in given if field not in (*_SETTINGS, *_REACH)]:
        raise UsageError(
            f"--{option_name(unused[0])} sets up ckptbench's own training loop; your job decides "
            "that for itself"
        )
    if not given.keys() & {"fault", "when", "crash_rank", "crash_at", "grace_s"}:
        kills = [PlannedFault("kill", when) for when in MOMENTS if when != "after-save"]
        return [*kills, PlannedFault(POWER_CUT, "after-save")]
    fault = given.get("fault", "preempt" if "grace_s" in given else "kill")
    if fault == "hang":
        raise UsageError(
            "--fault hang would only wait out your job's own timeout; --fault kill with "
            "--crash-rank shows what follows it"
        )
    if "grace_s" in given and fault != "preempt":
        raise UsageError("--grace is the notice of --fault preempt, and no other fault gives one")
    if "crash_rank" in given and fault in ("preempt", POWER_CUT):
        raise UsageError(f"--fault {fault} reaches all ranks, so it takes no --crash-rank")
    when = given.get("when", "after-save" if fault == POWER_CUT else "step")
    rank, grace_s = given.get("crash_rank"), given.get("grace_s", GRACE_S)
    return [PlannedFault(fault, when, rank, step, grace_s) for step in given.get("crash_at", (0,))]


def allowed_kinds(request: Request) -> tuple[str, ...] | None:
    """Gives `None` if the user has not chosen."""
    allowed: tuple[str, ...] | None = request.settings.get("allow")
    if allowed and NOTHING in allowed and len(set(allowed)) > 1:
        raise UsageError(f"--allow {NOTHING} takes no other kind beside it")
    return allowed


def check_command(command: Sequence[str]) -> None:
    if not any(PLACEHOLDER in word for word in command):
        raise UsageError(
            f"the command has no {PLACEHOLDER}. Put that where the job's checkpoints go, as in "
            f"--output {PLACEHOLDER}, so that the drill cannot harm your real ones"
        )
    if any(int(count) > 1 for count in _HOSTS_OPTION.findall(" ".join(command))):
        raise UsageError(f"the command asks for several hosts; {ONE_HOST}")
