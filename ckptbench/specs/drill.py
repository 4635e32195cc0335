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
    crash_rank: Annotated[
        int | None, _Drill(whole(0, 10**6), "Default: the last; of your job, all.")
    ] = None
    fault: Annotated[
        str | None,
        _Drill(
            choice("exception", "kill", "hang", "preempt", POWER_CUT),
            "exception, kill (default), hang or preempt; for your job also power-cut.",
        ),
    ] = None
    grace_s: Annotated[
        float | None,
        _Drill(positive(DURATION), "From a preemption's SIGTERM to its SIGKILL. Default: 30s."),
    ] = None
    when: Annotated[
        str | None,
        _Drill(
            choice(*MOMENTS),
            "step (default), mid-save or before-commit; for your job also save-start, "
            "last-file, background, delete, after-save, or every.",
        ),
    ] = None
    allow: Annotated[
        tuple[str, ...] | None,
        _Drill(
            choice(*DIFFERENCE_KINDS, NOTHING),
            "What may differ after your job's resume, or nothing. Default: "
            f"{','.join(USUALLY_ALLOWED)}. Others: hyperparameters, data, buffers, other-modules, "
            "weights.",
            sweep=True,
            effect="none",
        ),
    ] = None
    max_restarts: Annotated[
        int | None,
        _Drill(whole(0, 10**6), "Default: one for each fault, and at least 3.", effect="samples"),
    ] = None
