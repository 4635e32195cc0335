"""The gate on real, unchanged runs: how often it fails a build that it should pass."""

import json
import random
import subprocess
import sys
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from benchmarks.harness import COMMAND, Figures, Row, Setup, output_of
from ckptbench.analysis.figures.metrics import GATED, METRICS
from ckptbench.analysis.resultfile import decode_results
from ckptbench.analysis.schema import Result
from ckptbench.commands.gate.judge import judge
from ckptbench.commands.gate.rules import Rules
from tests.support import servers

HISTORY, TRIALS, DRAWS = 10, 20, 1000


def false_alarms(setup: Setup) -> Iterator[Row]:
    """20 default runs on MinIO, each gated against a history that starts with 10."""
    history, new = setup.folder / "history", setup.folder / "new.json"
    verdicts: Counter[str] = Counter()
    results = []
    with servers.s3() as target:
        for number in range(HISTORY + TRIALS):
            path = history / f"{number}.json" if number < HISTORY else new
            output_of(*COMMAND, "run", *servers.flags(target), "-o", path)
            results += decode_results(path.read_text(), path.name)
            if path == new:
                verdicts[_verdict(new, history)] += 1
    print(f"  {dict(verdicts)}", file=sys.stderr)
    setup.raw.append({"runs": list(map(_medians, results)), "verdicts": [dict(verdicts)]})
    # A true rate of 3% gives more than 2 in 20 about twice in 100 tries.
    yield Row("gate, false alarms", "unchanged runs", verdicts["regression"], TRIALS, most=0.1)
    alarms = _shuffled_alarms(results)
    yield Row("gate, false alarms", "draws from those runs", len(alarms), DRAWS)
    yield Row("gate, false alarms", "draws, by total time alone", alarms.count({"total"}), DRAWS)


def _verdict(new: Path, history: Path) -> str:
    gate = [*COMMAND, "gate", str(new), "--baseline", str(history), "--record", "--json"]
    outcome = json.loads(subprocess.run(gate, capture_output=True).stdout)
    detects = ", ".join(f"{c['metric']} {c['detectable']:.0%}" for c in outcome["checks"])
    print(f"  {outcome['verdict']}; detects {detects}", file=sys.stderr)
    return str(outcome["verdict"])


def _shuffled_alarms(results: list[Result]) -> list[set[str | None]]:
    """List the rules behind each alarm. Out of their order the runs have no drift."""
    rng = random.Random(0)
    draws = (rng.sample(results, HISTORY + 1) for _ in range(DRAWS))
    outcomes = (judge([new], Rules(), [past]) for new, *past in draws)
    alarms = (outcome for outcome in outcomes if outcome.verdict == "regression")
    return [{check.rule for check in alarm.checks if check.fails} for alarm in alarms]


def _medians(result: Result) -> Figures:
    return {
        f"{case.config.strategy} {name}": round(METRICS[name].cost(case) or 0, 4)
        for case in result.cases
        for name in (metric.name for metric in GATED if metric.phase)
    }
