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
            "The training time between saves. Default: each save starts when the previous one "
            "has committed.",
            sweep=True,
            effect="defines",
        ),
    ] = None
    compute: Annotated[
        str,
        _Schedule(
            choice("idle", "train"),
            "What a training step does: idle (default) sleeps, and train trains a small model.",
            effect="defines",
        ),
    ] = "idle"
    step_time_s: Annotated[
        float, _Schedule(DURATION, "The length of a training step. Default: 50ms.")
    ] = 0.05


@dataclass(frozen=True, kw_only=True)
class Sampling:
    """What one command measures. A later command on its checkpoints takes none of it over."""

    iterations: Annotated[
        int,
        _Schedule(
            whole(1, 100_000),
            "The number of saves to measure, and of loads. Default: 5.",
            effect="samples",
        ),
    ] = 5
    duration_s: Annotated[
        float | None,
        _Schedule(positive(DURATION), "Save and load for this long, in place of --iterations."),
    ] = None
    phases: Annotated[
        str,
        _Schedule(PHASES, "save,load (default), or save to skip the loads.", effect="defines"),
    ] = "save,load"
    warmup: Annotated[
        int,
        _Schedule(
            whole(0, 1000),
            "The number of saves before measuring begins. Default: 1.",
            effect="samples",
        ),
    ] = 1
    keep_last: Annotated[
        int | None,
        _Schedule(
            whole(1, 1_000_000),
            "Keep only the newest N checkpoints during the run. Default: all, or 2 with "
            "--duration.",
        ),
    ] = None
    calibrate: Annotated[
        bool,
        _Tuning(
            FLAG,
            "Also run with no storage, to show whether ckptbench itself is the bottleneck.",
            effect="none",
        ),
    ] = False
    trace: Annotated[
        bool,
        Option(
            FLAG,
            "Record individual requests, for -o FILE.trace.json.",
            group="Output",
            effect="samples",
            of_reader=True,
        ),
    ] = False
    inject: Annotated[
        tuple[Injection, ...],
        _Training(
            INJECTION,
            "Inject a fault, as in error:rank=1,step=2. The fault slow takes a rank and a "
            "throughput such as rate=20MB/s.",
            repeat=True,
        ),
    ] = ()

    @property
    def has_loads(self) -> bool:
        return self.phases != "save"
