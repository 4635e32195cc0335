"""Run the comparisons, print a Markdown table, and exit 1 if a target is missed."""

import argparse
import os
import sys
import tempfile
from pathlib import Path

from benchmarks import (
    adaptive,
    alarms,
    azurite,
    clientlimit,
    closing,
    crashpoints,
    diagnosis,
    disk,
    drills,
    frameworks,
    gcs,
    gpu,
    growth,
    manyranks,
    memory,
    record,
    release,
    replay,
    replicas,
    s3,
    startup,
    stream,
    truth,
    verify,
)
from benchmarks.harness import Lacking, Row, Setup

COMPARISONS = {
    "disk": disk.large_file,
    "disk-kb": disk.small_files,
    "disk-mb": disk.medium_files,
    "delayed": disk.delayed_mount,
    "s3": s3.large_object,
    "s3-far": s3.distant_store,
    "s3-mb": s3.medium_objects,
    "s3-kb": s3.small_objects,
    "adaptive": adaptive.beside_fixed_settings,
    "defaults": adaptive.beside_defaults,
    "azure": azurite.beside_peers,
    "s3-cpu": s3.cpu_time,
    "s3-rest": closing.after_a_rest,
    "s3-closing": closing.after_100_requests,
    "s3-release": release.near_store,
    "s3-release-others": release.other_stores,
    "client-limit": clientlimit.one_rank,
    "libaio": disk.batched_reads,
    "barrier": manyranks.barriers,
    "gcs-peers": gcs.beside_obstore,
    "ranks": manyranks.start_up,
    "coordinator": manyranks.coordinators_load,
    "endpoints": s3.two_endpoints,
    "connector": frameworks.connector,
    "stream": stream.streamed,
    "long-run": stream.long_run,
    "gcs": gcs.capped_connections,
    "stall": memory.stalls,
    "frameworks": frameworks.bare_scripts,
    "memory": memory.peaks,
    "record": record.accuracy,
    "record-cost": record.overhead,
    "record-scale": record.many_saves,
    "replay-disk": replay.on_a_slow_disk,
    "replay-s3": replay.on_two_stores,
    "replay-gain": replay.promised_gains,
    "replay-tenth": replay.past_the_dirty_limit,
    "drill-habits": drills.known_habits,
    "drill-stacks": drills.real_stacks,
    "drill-time": drills.time_taken,
    "drill-compare": drills.cost_of_comparing,
    "drill-every": crashpoints.beside_ckpt_chaos,
    "drill-every-safe": drills.safe_at_every_point,
    "replicas": replicas.counted_traffic,
    "replicas-hosts": replicas.on_two_hosts,
    "replicas-bare": replicas.bare_scripts,
    "replicas-delayed": replicas.where_mapping_crawls,
    "verify-cached": verify.from_the_page_cache,
    "verify-cold": verify.cold,
    "verify-quick": verify.many_distant_files,
    "verify-memory": verify.memory,
    "startup": startup.commands,
    "truth": truth.known_answers,
    "growth": growth.ten_times,
    "growth-files": growth.many_files,
    "limits": diagnosis.known_limits,
    "tuning": diagnosis.beside_a_grid,
    "drift": diagnosis.drift,
    "gpu": gpu.snapshots,
    "alarms": alarms.false_alarms,
}


def main() -> int:
    arguments = _arguments()
    os.environ.update(AWS_EC2_METADATA_DISABLED="true", NO_GCE_CHECK="true")
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    print("| Work | Beside | Ours | Theirs | Ratio (95%) | Target |\n|---|---|--:|--:|--:|---|")
    met = True
    for name in arguments.names or [name for name in COMPARISONS if name not in ("gpu", "alarms")]:
        print(name, file=sys.stderr)
        with tempfile.TemporaryDirectory(prefix="ckptbench-peers-", dir=arguments.folder) as folder:
            setup = Setup(Path(folder).absolute(), arguments.rounds)
            try:
                rows = list(COMPARISONS[name](setup))
            except Lacking as lack:
                print(f"{name} was not run: it needs {lack}", file=sys.stderr)
                met = False
                continue
        print("\n".join(map(_line, rows)), flush=True)
        met &= all(row.met for row in rows)
        if arguments.keep:
            setup.keep(rows, arguments.keep / f"{name}.json")
    return 0 if met else 1


def _arguments() -> argparse.Namespace:
    listed = "\n".join(f"  {name}: {compare.__doc__}" for name, compare in COMPARISONS.items())
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks", epilog=listed, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("names", nargs="*", help="default: all but gpu and alarms")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--folder", default=".", help="on the disk to measure")
    parser.add_argument("--keep", type=Path, help="a folder for every round's figures")
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(COMPARISONS):
        parser.error(f"unknown comparison: {', '.join(unknown)}")
    return arguments


def _line(row: Row) -> str:
    limits = [f"{sign} {bound:g}" for sign, bound in (("≥", row.least), ("≤", row.most)) if bound]
    target = ", ".join(limits) + ("" if row.met else ", **missed**")
    ours, theirs = (f"{n:,.0f}" if n >= 100 else f"{n:.3g}" for n in (row.ours, row.theirs))
    ratio = f"{row.ratio:.2f}" + (
        " ({:.2f} to {:.2f})".format(*row.interval) if row.interval else ""
    )
    return f"| {row.work} | {row.beside} | {ours} | {theirs} | {ratio} | {target} |"


if __name__ == "__main__":
    sys.exit(main())
