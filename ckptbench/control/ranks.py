"""Run one case on the ranks, and gather what they report."""

from collections.abc import Callable

import msgspec
from msgspec import structs

from ckptbench.analysis import latency, stragglers
from ckptbench.analysis.schema import Case
from ckptbench.analysis.summary import summarize
from ckptbench.analysis.warnings import warnings_for
from ckptbench.checkpoints.steps import damaged, step_folder
from ckptbench.control.observer import Observer
from ckptbench.control.pulse import Pulse
from ckptbench.launch.fleet import Fleet
from ckptbench.launch.wire import Heartbeat
from ckptbench.measure.job import Job, Sample
from ckptbench.parts.stores import client_for
from ckptbench.planning.cases import CasePlan
from ckptbench.planning.config import Config
from ckptbench.planning.methods import data_files

RANK_ENTRY = "ckptbench.measure.rank:main"


def new_case(plan: CasePlan) -> Case:
    return Case(
        id=plan.id,
        config=plan.config,
        payload_bytes=plan.work.payload_bytes(),
        files=data_files(plan.config, plan.work) or 0,
        parameters=plan.work.parameters(),
        plan_digest=plan.digest,
        reading=plan.reading,
        full_size=plan.full_size,
    )


def execute(case: Case, job: Job, fleet: Fleet, observer: Observer) -> None:
    def receive(body: bytes) -> None:
        add_sample(case, job, msgspec.json.decode(body, type=Sample), observer)

    try:
        run_ranks(RANK_ENTRY, job, fleet, receive, Pulse(observer).hear)
    finally:
        conclude(case)


def run_ranks(
    entry: str,
    job: Job,
    fleet: Fleet,
    on_report: Callable[[bytes], None],
    on_beat: Callable[[Heartbeat], None] = lambda _: None,
) -> None:
    own, config = job.own_folders, job.config
    apart = own.hosts if own and not config.keep_data else ()
    fleet.run(
        entry,
        msgspec.json.encode(job),
        ranks=config.ranks,
        preload=modules_to_preload(entry, config),
        hang_timeout_s=config.hang_timeout_s,
        on_report=on_report,
        on_beat=on_beat,
        scratch=job.scratch,
        data=dict.fromkeys(apart, job.location.parent()[0].place),
    )


def conclude(case: Case) -> None:
    case.summary = summarize(case)
    case.scores, case.stragglers = stragglers.scores(case), stragglers.stragglers(case)
    case.warnings = warnings_for(case)


def modules_to_preload(entry: str, config: Config) -> list[str]:
    """List the modules that the agents import once, for all their ranks."""
    entries = [entry, config.strategy_spec.entry, client_for(config.store_kind).entry]
    entries += config.engine_spec.safe_imports or [config.engine_spec.entry]
    optimizers = ["torch._dynamo"] if config.compute == "train" else []
    return [each.partition(":")[0] for each in entries] + optimizers


def add_sample(case: Case, job: Job, sample: Sample, observer: Observer) -> None:
    if sample.save:
        case.saves.append(sample.save)
    if sample.files and case.config.engine_spec.is_opaque:
        case.files = sample.files
    if sample.load:
        case.loads.append(sample.load)
    if not (sample.save and sample.save.warmup):
        case.requests = latency.merge([*case.requests, *sample.requests])
    # Only the leader's probe has seen a file's layout, where the folder has none of its own.
    striping = sample.storage.striping or case.storage.striping
    case.ranks, case.storage = sample.ranks, structs.replace(sample.storage, striping=striping)
    observer.sampled(case, sample.save or sample.load)
    if sample.load and sample.problems:
        location = job.source.shown if job.source and not case.saves else case.location
        raise damaged(f"{location}/{step_folder(sample.load.step)}", sample.problems)
