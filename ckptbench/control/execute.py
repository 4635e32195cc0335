"""Run one case on the ranks, and gather what they report."""

import msgspec

from ckptbench.analysis import latency
from ckptbench.analysis.schema import Case
from ckptbench.analysis.summary import summarize
from ckptbench.analysis.warnings import warnings_for
from ckptbench.backends.registry import backend_entry
from ckptbench.control.observer import Observer
from ckptbench.launch.fleet import Fleet
from ckptbench.measure.checkpoints import damaged, step_folder
from ckptbench.measure.job import Job, Sample
from ckptbench.planning.cases import CasePlan
from ckptbench.planning.config import Config
from ckptbench.planning.methods import ENGINE_CLASSES, data_files

RANK_ENTRY = "ckptbench.measure.rank:main"


def new_case(plan: CasePlan) -> Case:
    return Case(
        id=plan.id,
        config=plan.config,
        payload_bytes=plan.work.payload_bytes(),
        files=data_files(plan.config, plan.work),
        parameters=plan.work.parameters(),
        plan_digest=plan.digest,
    )


def execute(case: Case, job: Job, fleet: Fleet, observer: Observer) -> None:
    def receive(body: bytes) -> None:
        sample = msgspec.json.decode(body, type=Sample)
        _add(case, sample)
        observer.sampled(case)
        if sample.load and sample.problems:
            raise damaged(f"{case.location}/{step_folder(sample.load.step)}", sample.problems)

    try:
        fleet.run(
            RANK_ENTRY,
            msgspec.json.encode(job),
            ranks=job.config.ranks,
            preload=_modules(job.config),
            scratch=job.scratch,
            hang_timeout_s=job.config.hang_timeout_s,
            on_report=receive,
        )
    finally:
        case.summary = summarize(case)
        case.warnings += warnings_for(case)


def _modules(config: Config) -> list[str]:
    """Those that the agents import once, for all their ranks."""
    entries = RANK_ENTRY, ENGINE_CLASSES[config.engine], backend_entry(config.backend).value
    optimizers = ["torch._dynamo"] if config.compute == "train" else []
    return [entry.partition(":")[0] for entry in entries] + optimizers


def _add(case: Case, sample: Sample) -> None:
    if sample.save:
        case.saves.append(sample.save)
    if sample.load:
        case.loads.append(sample.load)
    if not (sample.save and sample.save.warmup):
        case.requests = latency.merge([*case.requests, *sample.requests])
    case.ranks, case.storage = sample.ranks, sample.storage
