"""Run the comparisons, print a Markdown table, and exit 1 if a target is missed."""

import argparse
import os
import sys
import tempfile
from pathlib import Path

from benchmarks import alarms, disk, s3
from benchmarks.harness import Row, Setup

COMPARISONS = {"disk": disk.large_file, "s3": s3.large_object, "alarms": alarms.false_alarms}


def main() -> int:
    listed = "\n".join(f"  {name}: {compare.__doc__}" for name, compare in COMPARISONS.items())
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks", epilog=listed, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("names", nargs="*", help="the comparisons to run; default: all")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--folder", default=".", help="on the disk to measure")
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(COMPARISONS):
        parser.error(f"unknown comparison: {', '.join(unknown)}")
    os.environ.update(AWS_EC2_METADATA_DISABLED="true", NO_GCE_CHECK="true")
    rows: list[Row] = []
    complete = True
    with tempfile.TemporaryDirectory(prefix="ckptbench-peers-", dir=arguments.folder) as folder:
        for name in arguments.names or COMPARISONS:
            print(name, file=sys.stderr)
            try:
                rows += COMPARISONS[name](Setup(Path(folder).absolute(), arguments.rounds))
            except FileNotFoundError as error:
                print(f"{name} was not run: it needs {error.filename}", file=sys.stderr)
                complete = False
    print("| Work | Beside | Ours | Theirs | Ratio | Target |\n|---|---|--:|--:|--:|---|")
    for row in rows:
        print(_line(row))
    return 0 if complete and all(row.met for row in rows) else 1


def _line(row: Row) -> str:
    limits = [f"{sign} {bound:g}" for sign, bound in (("≥", row.least), ("≤", row.most)) if bound]
    target = ", ".join(limits) + ("" if row.met else ", **missed**")
    ours, theirs = (f"{n:,.0f}" if n >= 100 else f"{n:.3g}" for n in (row.ours, row.theirs))
    return f"| {row.work} | {row.beside} | {ours} | {theirs} | {row.ratio:.2f} | {target} |"


if __name__ == "__main__":
    sys.exit(main())
