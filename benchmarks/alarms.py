"""The gate on real, unchanged runs: how often it fails a build that it should pass."""

import json
import subprocess
import sys
from collections import Counter
from collections.abc import Iterator

from benchmarks.harness import COMMAND, Row, Setup, output_of
from tests.support import servers

HISTORY, TRIALS = 10, 20


def false_alarms(setup: Setup) -> Iterator[Row]:
    """20 default runs on MinIO, each gated against a history that starts with 10."""
    history, new = setup.folder / "history", setup.folder / "new.json"
    verdicts: Counter[str] = Counter()
    with servers.s3() as target:
        for number in range(HISTORY):
            output_of(*COMMAND, "run", *servers.flags(target), "-o", history / f"{number}.json")
        for _ in range(TRIALS):
            output_of(*COMMAND, "run", *servers.flags(target), "-o", new)
            gate = ["gate", new, "--baseline", history, "--record", "--json"]
            done = subprocess.run([*COMMAND, *gate], capture_output=True)
            outcome = json.loads(done.stdout)
            verdicts[outcome["verdict"]] += 1
            detects = ", ".join(f"{c['metric']} {c['detectable']:.0%}" for c in outcome["checks"])
            print(f"  {outcome['verdict']}; detects {detects}", file=sys.stderr)
    print(f"  {dict(verdicts)}", file=sys.stderr)
    # A true rate of 5% gives more than 3 in 20 less than twice in 100 tries.
    yield Row("gate, false alarms", "unchanged runs", verdicts["regression"], TRIALS, most=0.15)
