"""`--calibrate`: run a case again with the storage taken out, to find the harness's own limit."""

from dataclasses import replace

import msgspec
from msgspec import structs

from ckptbench.analysis.figures.summary import rate_mb_s
from ckptbench.analysis.schema import Case, Ceiling, Spread
from ckptbench.launch.assignment import Assignment, Sample
from ckptbench.launch.fleet import Fleet
from ckptbench.planning.targets import Target
from ckptbench.runner.ranks import RANK_ENTRY, run_ranks, sum_up
from ckptbench.specs.stores import NOWHERE

_MOST_ITERATIONS = 5


def calibrate(case: Case, assignment: Assignment, fleet: Fleet) -> None:
    iterations = min(assignment.config.iterations, _MOST_ITERATIONS)
    bare = replace(
        assignment.config,
        backend=NOWHERE.name,
        iterations=iterations,
        warmup=1,
        interval_s=None,
        duration_s=None,
        inject=(),
    )
    nowhere = Target(name="", backend=NOWHERE.name, place="nowhere")
    samples: list[Sample] = []
    run_ranks(
        RANK_ENTRY,
        structs.replace(assignment, config=bare, location=nowhere, own_folders=None, between=None),
        fleet,
        lambda body: samples.append(msgspec.json.decode(body, type=Sample)),
    )
    saves = Spread.of(each.save.durable_s for each in samples if each.save and not each.save.warmup)
    loads = Spread.of(each.load.load_s for each in samples if each.load)
    summary, size_bytes = case.summary, case.payload_bytes
    case.ceiling = Ceiling(
        save_mb_s=rate_mb_s(size_bytes, saves.mean) if saves else None,
        load_mb_s=rate_mb_s(size_bytes, loads.mean) if loads else None,
        save_share=saves.mean / summary.save_s.mean if saves and summary.save_s else None,
        load_share=loads.mean / summary.load_s.mean if loads and summary.load_s else None,
    )
    sum_up(case)
