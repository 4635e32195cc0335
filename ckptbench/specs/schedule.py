"""The settings that say what the trainer does between saves, and which samples are taken."""

from dataclasses import dataclass
from functools import partial
from typing import Annotated

from ckptbench.options.injection import INJECTION, Injection
from ckptbench.options.option import Option
from ckptbench.options.values import (
    DURATION,
    FLAG,
    PHASES,
    choice,
    positive,
    whole,
)

_Schedule = partial(Option, group="Schedule")
_Tuning = partial(Option, group="Tuning")
_Training = partial(Option, group="Ranks and method")


@dataclass(frozen=True, kw_only=True)
class Pace:
    """The training between two saves."""

    interval_s: Annotated[
        float | None,
        _Schedule(
            DURATION,
            "Training time between saves. Default: until the last save has committed.",
            sweep=True,
            effect="defines",
        ),
    ] = None
    compute: Annotated[
        str,
        _Schedule(
            choice("idle", "train"),
            "A step sleeps (idle, the default), or trains a small model (train).",
            effect="defines",
        ),
    ] = "idle"
    step_time_s: Annotated[float, _Schedule(DURATION, "Length of a step. Default: 50ms.")] = 0.05


@dataclass(frozen=True, kw_only=True)
class Sampling:
    """What one command measures. A later command on its checkpoints takes none of it over."""

    iterations: Annotated[
        int,
        _Schedule(
            whole(1, 100_000), "Measured saves, and as many loads. Default: 5.", effect="samples"
        ),
    ] = 5
    duration_s: Annotated[
        float | None,
        _Schedule(positive(DURATION), "Save and load for this long, in place of --iterations."),
    ] = None
    phases: Annotated[
        str,
        _Schedule(PHASES, "save,load (default), or save to read nothing.", effect="defines"),
    ] = "save,load"
    warmup: Annotated[
        int, _Schedule(whole(0, 1000), "Unmeasured saves. Default: 1.", effect="samples")
    ] = 1
    keep_last: Annotated[
        int | None,
        _Schedule(
            whole(1, 1_000_000), "Retain the newest N checkpoints. Default: all; 2 for --duration."
        ),
    ] = None
    calibrate: Annotated[
        bool,
        _Tuning(
            FLAG, "Also measure with the storage taken out, to find our own limit.", effect="none"
        ),
    ] = False
    trace: Annotated[
        bool,
        Option(
            FLAG,
            "Keep single requests, for -o FILE.trace.json.",
            group="Output",
            effect="samples",
            of_reader=True,
        ),
    ] = False
    inject: Annotated[
        tuple[Injection, ...],
        _Training(
            INJECTION,
            "Like error:rank=1,step=2. Or slow, which also takes rate=20MB/s.",
            repeat=True,
        ),
    ] = ()

    @property
    def has_loads(self) -> bool:
        return self.phases != "save"
