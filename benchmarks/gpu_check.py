"""Check the whole CUDA path on this machine, in one table. `make gpu-check` runs this.

It needs no network, server or cloud SDK. An installed ckptbench is preferred to this checkout.
"""

import argparse
import contextlib
import os
import subprocess
import sys
import tempfile
import time
from collections import Counter
from importlib.util import find_spec
from pathlib import Path

from benchmarks.harness import COMMAND

_ROOT = Path(__file__).parents[1]
_NEEDED = ("msgspec", "numpy", "psutil", "rich", "torch", "typer")
_CHECK_WIDTH = 40


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda")
    parser.add_argument("--folder", type=Path, default=".", help="on the disk to write to")
    parser.add_argument(
        "--output", type=Path, default=f"results/gpu-check-{time.strftime('%F-%H%M%S')}"
    )
    arguments = parser.parse_args()
    if missing := [name for name in _NEEDED if not find_spec(name)]:
        parser.exit(2, f"error: this needs: {sys.executable} -m pip install {' '.join(missing)}\n")
    output = arguments.output.absolute()
    output.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="ckptbench-gpu-check-", dir=arguments.folder) as target:
        has_failed = _check(arguments.device, output, Path(target).absolute())
    print(f"The results and logs are in {arguments.output}")
    return int(has_failed)


def _check(device: str, output: Path, target: Path) -> bool:
    """Write each row as it comes, so that none is lost if this is cut off."""
    from benchmarks.gpu_checks import Checks
    from ckptbench.units import format_duration

    verdicts: Counter[str] = Counter()
    start_s = time.monotonic()
    # In the target, `python -m ckptbench` does not find the checkout first.
    with contextlib.chdir(target), (output / "table.txt").open("w") as table:

        def write(text: str) -> None:
            for file in (table, sys.stdout):
                print(text, file=file, flush=True)

        if subprocess.run([*COMMAND, "--version"], capture_output=True).returncode:
            paths = filter(None, (str(_ROOT), os.environ.get("PYTHONPATH")))
            os.environ["PYTHONPATH"] = os.pathsep.join(paths)
        for line in Checks(device, output, target).lines():
            verdicts[line.verdict] += 1
            write(f"{line.check:{_CHECK_WIDTH}}  {line.verdict:7}  {line.detail}")
        bad = verdicts["FAILED"] + verdicts["MISSED"]
        outcome = f"{bad} of {verdicts.total()} checks did not pass" if bad else "No check failed"
        not_run = f" {verdicts['not run']} did not run." if verdicts["not run"] else ""
        write(
            f"\n{outcome} on {device}, in {format_duration(time.monotonic() - start_s)}.{not_run}"
        )
    return bad > 0


if __name__ == "__main__":
    sys.exit(main())
