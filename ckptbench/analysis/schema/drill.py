"""What a drill adds to its case."""

from typing import Annotated

from msgspec import Meta, Struct

from ckptbench.analysis.schema.bounds import Count, Offset, Seconds


class Leftovers(Struct, kw_only=True):
    """What a fault left on storage."""

    committed_steps: list[int] = []
    torn_steps: list[int] = []
    torn_files: Count = 0
    torn_bytes: Count = 0
    open_uploads: Count = 0


class Fault(Struct, kw_only=True):
    step: int
    planned: bool = True
    rank: int | None = None
    kind: str | None = None
    when: str | None = None
    error: str = ""
    detect_s: Seconds | None = None
    restart_s: Seconds | None = None
    load_s: Seconds | None = None
    recovery_s: Seconds | None = None
    """From the fault until training goes on, verification included."""
    resumed_from_step: int | None = None
    steps_lost: Count | None = None
    left: Leftovers | None = None
    saved_in_time: bool | None = None
    """Under `--fault preempt`: whether the save that the notice asked for was committed."""
    margin_s: Offset | None = None
    """From that commit to the deadline. Below zero it is an estimate, from the other saves."""
    agreed_s: Seconds | None = None
    """From the notice until the ranks had ended their step, and agreed to save."""
    waited_s: Seconds | None = None
    """What they then waited for the save in flight."""


class Drill(Struct, kw_only=True):
    first_step: int = 0
    final_step: int = 0
    restarts: Count = 0
    goodput: Annotated[float, Meta(ge=0, le=1)] | None = None
    useful_s: Seconds | None = None
    wall_s: Seconds | None = None
    verified: bool = False
    """The final state is that of a run with no fault."""
    faults: list[Fault] = []
    largest_fit_bytes: Count | None = None
    """The largest checkpoint that every notice of a preemption would have left time for."""
    corrupt: list[str] = []
    resume_command: str | None = None
