"""The settings that only a drill has."""

from dataclasses import dataclass
from functools import partial
from typing import Annotated, Literal, get_args

from ckptbench.options.option import Option
from ckptbench.options.values import DURATION, choice, positive, whole

POWER_CUT = "power-cut"
GRACE_S = 30.0
EVERY, LAST_FILE = "every", "last-file"
SLURM, KUBERNETES = "slurm", "kubernetes"
MOMENTS = {
    "step": "between saves",
    "save-start": "at the start of a save",
    "mid-save": "in the middle of a save",
    "before-commit": "at the end of a save",
    "background": "during a background save",
    "delete": "while an older checkpoint is deleted",
    "after-save": "just after a save",
    LAST_FILE: "before the last file of a save",
    EVERY: "at every crash point",
}
"""The values of `--when`, each in words."""
MOMENTS_OF_OUR_LOOP = ("step", "mid-save", "before-commit")
DifferenceKind = Literal[
    "hyperparameters", "data", "random-state", "buffers", "other-modules", "grad-scaler", "weights"
]
DIFFERENCE_KINDS: tuple[DifferenceKind, ...] = get_args(DifferenceKind)
USUALLY_ALLOWED, NOTHING = ("random-state", "grad-scaler"), "nothing"

_Drill = partial(Option, group="Drill", effect="defines")
_STEP = whole(1, 10**7)


@dataclass(frozen=True, kw_only=True)
class DrillOptions:
    steps: Annotated[
        int | None, _Drill(_STEP, "The step at which the built-in loop ends. Default: 20.")
    ] = None
    save_every: Annotated[
        int | None, _Drill(_STEP, "The steps between the built-in loop's saves. Default: 5.")
    ] = None
    crash_at: Annotated[
        tuple[int, ...],
        _Drill(
            _STEP,
            "The steps at which to inject a fault. For your own job, the earliest such step. "
            "Default: one fault, or none if you give only --steps.",
            sweep=True,
        ),
    ] = ()
    crash_rank: Annotated[
        int | None,
        _Drill(
            whole(0, 10**6),
            "The rank that gets the fault. Default: all ranks of your job, or the last rank of "
            "the built-in loop.",
        ),
    ] = None
    fault: Annotated[
        str | None,
        _Drill(
            choice("exception", "kill", "hang", "preempt", POWER_CUT),
            "The fault to inject: kill (default), exception or preempt. Your own job also takes "
            "power-cut, and the built-in loop takes hang.",
        ),
    ] = None
    grace_s: Annotated[
        float | None,
        _Drill(
            positive(DURATION),
            "The time between a preemption's SIGTERM and its SIGKILL. Default: 30s.",
        ),
    ] = None
    when: Annotated[
        str | None,
        _Drill(
            choice(*MOMENTS),
            "When to inject the fault: step, save-start, mid-save, last-file, before-commit, "
            "background, delete, after-save or every. Default: each of those moments, unless you "
            "give another fault option. The built-in loop takes only step (default), mid-save "
            "and before-commit.",
        ),
    ] = None
    allow: Annotated[
        tuple[str, ...] | None,
        _Drill(
            choice(*DIFFERENCE_KINDS, NOTHING),
            "What may differ after your job resumes, or nothing. Default: "
            f"{','.join(USUALLY_ALLOWED)}. Others: hyperparameters, data, buffers, "
            "other-modules, weights.",
            sweep=True,
            effect="none",
        ),
    ] = None
    max_restarts: Annotated[
        int | None,
        _Drill(
            whole(0, 10**6),
            "How often the built-in loop may restart. Default: once for each fault, and at "
            "least 3 times.",
            effect="samples",
        ),
    ] = None
