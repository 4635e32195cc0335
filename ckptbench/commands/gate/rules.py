"""The options that decide a gate's verdict."""

from dataclasses import replace
from functools import partial
from typing import Annotated

from msgspec import Struct

from ckptbench.analysis.figures.metrics import METRIC
from ckptbench.commands.gate.budgets import BUDGET, Budget
from ckptbench.options.option import Option
from ckptbench.options.values import FLAG, SHARE, text
from ckptbench.planning.request import CASES

DEFAULT_MAX_SLOWDOWN = 0.25

_Rule = partial(Option, group="Rules")
_History = partial(Option, group="History")


class Rules(Struct, frozen=True, kw_only=True):
    init: Annotated[
        bool, _History(FLAG, "If the baseline is empty, start it with these results.")
    ] = False
    accept: Annotated[
        str | None,
        _History(text("REASON"), "Make these results the new baseline, for an intended change."),
    ] = None
    metric: Annotated[
        tuple[str, ...],
        _Rule(
            METRIC,
            "The metrics to check. Default: stall_s,save_s,load_s. For a recording it is "
            "stall_s,lost_s, and also save_s if the job syncs its saves.",
            sweep=True,
        ),
    ] = ()
    case: Annotated[tuple[str, ...], replace(CASES, group="Rules")] = ()
    min_effect: Annotated[
        float, _Rule(SHARE, "The smallest slowdown that the t-test may fail. Default: 10%.")
    ] = 0.10
    max_slowdown: Annotated[
        float | None,
        _Rule(
            SHARE,
            "Fail any slowdown above this. Default: 25% until the baseline has five runs, after "
            "which the t-test decides.",
        ),
    ] = None
    fail_above: Annotated[
        float | None,
        _Rule(
            SHARE,
            "Also fail any slowdown above this, however noisy the baseline is. Unlike "
            "--max-slowdown, it never loosens another rule.",
        ),
    ] = None
    budget: Annotated[
        tuple[Budget, ...],
        _Rule(BUDGET, "A limit such as 'save_mb_s>=500' or 'async:stall_s<=2s'.", repeat=True),
    ] = ()
    strict: Annotated[bool, _Rule(FLAG, "Fail on an inconclusive or incomparable row too.")] = False
    allow_sandbox: Annotated[bool, _Rule(FLAG, "Accept results from a temporary local server.")] = (
        False
    )

    @property
    def threshold(self) -> float:
        """The slowdown that fails where there are too few runs for a t-test."""
        usual = DEFAULT_MAX_SLOWDOWN if self.max_slowdown is None else self.max_slowdown
        return usual if self.fail_above is None else min(usual, self.fail_above)

    @property
    def backstop(self) -> float | None:
        """The slowdown that fails whatever a t-test finds."""
        given = (share for share in (self.max_slowdown, self.fail_above) if share is not None)
        return min(given, default=None)
