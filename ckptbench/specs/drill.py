"""The settings that only a drill has."""

from dataclasses import dataclass
from functools import partial
from typing import Annotated

from ckptbench.options.option import Option
from ckptbench.options.values import DURATION, choice, positive, whole

_Drill = partial(Option, group="Drill", effect="defines")
_STEP = whole(1, 10**7)


@dataclass(frozen=True, kw_only=True)
class DrillOptions:
    steps: Annotated[int | None, _Drill(_STEP, "Train to this step. Default: 20.")] = None
    save_every: Annotated[int | None, _Drill(_STEP, "Steps between saves. Default: 5.")] = None
    crash_at: Annotated[
        tuple[int, ...],
        _Drill(
            _STEP,
            "The steps with a fault. Default: one; none if only --steps is given.",
            sweep=True,
        ),
    ] = ()
    crash_rank: Annotated[int | None, _Drill(whole(0, 10**6), "Default: the last.")] = None
    fault: Annotated[
        str | None,
        _Drill(
            choice("exception", "kill", "hang", "preempt"),
            "exception, kill (default), hang or preempt.",
        ),
    ] = None
    grace_s: Annotated[
        float | None,
        _Drill(positive(DURATION), "From a preemption's SIGTERM to its SIGKILL. Default: 30s."),
    ] = None
    when: Annotated[
        str | None,
        _Drill(
            choice("step", "mid-save", "before-commit"),
            "step (default), mid-save or before-commit.",
        ),
    ] = None
    max_restarts: Annotated[
        int | None,
        _Drill(whole(0, 10**6), "Default: one for each fault, and at least 3.", effect="samples"),
    ] = None
