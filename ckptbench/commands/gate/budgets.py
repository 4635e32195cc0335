"""Absolute limits, such as `save_mb_s>=500`."""

import operator
import re
import statistics
from collections.abc import Callable, Sequence
from typing import NamedTuple

from ckptbench.analysis.caseruns import CaseRun
from ckptbench.analysis.figures.metrics import METRICS, metric_name
from ckptbench.commands.gate.verdicts import Check
from ckptbench.errors import UsageError
from ckptbench.options.values import NUMBER, Kind
from ckptbench.units import MB, parse_duration, parse_rate, parse_share, parse_size

_BUDGET = re.compile(r"(?:(.+):)?([^:<>=]+)(<=|>=|<|>)([^<>=]+)")
_HOLDS = {"<=": operator.le, ">=": operator.ge, "<": operator.lt, ">": operator.gt}
_PARSERS: dict[str, Callable[[str], float]] = {
    "s": parse_duration,
    "bytes": parse_size,
    "share": parse_share,
    "count": NUMBER.parse,
    "mb_s": lambda text: parse_rate(text) / MB,
}


class Budget(NamedTuple):
    text: str
    cases: tuple[str, ...]
    metric: str
    relation: str
    limit: float

    def check(self, runs: Sequence[CaseRun]) -> Check | None:
        """Hold one case's runs against the limit. `None` if they lack the metric."""
        metric, case = METRICS[self.metric], runs[0].case
        costs = [cost for run in runs if (cost := metric.lasting_cost(run.case)) is not None]
        if not costs:
            return None
        value = metric.value(max(costs) if metric.is_extreme else statistics.median(costs), case)
        return Check(
            case=case.id,
            metric=self.metric,
            against="budget",
            rule="budget",
            verdict="pass" if _HOLDS[self.relation](value, self.limit) else "failed",
            baseline=self.limit,
            candidate=value,
            candidate_runs=len(costs),
            reason=self.text,
        )


def _parse(typed: str) -> Budget:
    text = typed.strip().replace("≥", ">=").replace("≤", "<=")
    if not (match := _BUDGET.fullmatch(text)):
        raise UsageError(
            f"'{typed}' is no budget; write it like 'save_mb_s>=500', in quotes, so that the "
            "shell leaves it alone"
        )
    metric = METRICS[metric_name(match[2])]
    if match[3].startswith(">") != metric.more_is_better:
        better = "more is better: use >=" if metric.more_is_better else "less is better: use <="
        raise UsageError(f"'{typed}' would pass a slower run; for {metric.name} {better}")
    cases = (match[1].strip(),) if match[1] else ()
    return Budget(text, cases, metric.name, match[3], _PARSERS[metric.unit](match[4]))


BUDGET = Kind("LIMIT", _parse)
