"""Run one case on the ranks, and gather what they report."""

from collections.abc import Callable

import msgspec

from ckptbench.analysis.figures import stragglers
from ckptbench.analysis.figures.summary import summarize
from ckptbench.analysis.schema import Case
from ckptbench.analysis.warnings import warnings_for
from ckptbench.launch.assignment import Assignment, Sample
from ckptbench.launch.fleet import Fleet
from ckptbench.launch.wire import Heartbeat
from ckptbench.planning.cases import CasePlan
from ckptbench.planning.config import Config
from ckptbench.planning.methods import data_files
from ckptbench.planning.repeat import target_options
from ckptbench.runner.case_builder import CaseBuilder
from ckptbench.runner.observer import Observer
from ckptbench.specs.stores import entry_of

RANK_ENTRY = "ckptbench.rank.loop:main"


def new_case(plan: CasePlan) -> Case:
    return Case(
        id=plan.id,
        config=plan.config,
        options=target_options(plan.target) | plan.chosen,
        payload_bytes=plan.work.payload_bytes(),
        files=data_files(plan.config, plan.work) or 0,
        parameters=plan.work.parameters(),
        plan_digest=plan.digest,
        reading=plan.reading,
        full_size=plan.full_size,
    )


def execute(
    case: Case,
    assignment: Assignment,
    fleet: Fleet,
    observer: Observer,
    on_beat: Callable[[], None],
) -> None:
    builder = CaseBuilder(case, assignment.round, observer)

    def receive(body: bytes) -> None:
        builder.add_verified(msgspec.json.decode(body, type=Sample), assignment)

    def hear(beat: Heartbeat) -> None:
        builder.hear(beat)
        on_beat()

    try:
        run_ranks(RANK_ENTRY, assignment, fleet, receive, hear)
    finally:
        sum_up(case)


def run_ranks(
    entry: str,
    assignment: Assignment,
    fleet: Fleet,
    on_report: Callable[[bytes], None],
    on_beat: Callable[[Heartbeat], None] = lambda _: None,
) -> None:
    own, config = assignment.own_folders, assignment.config
    apart = own.hosts if own and not config.keep_data else ()
    fleet.run(
        entry,
        msgspec.json.encode(assignment.rewritten(fleet.secrets.conceal)),
        ranks=config.ranks,
        preload=modules_to_preload(entry, config),
        hang_timeout_s=config.hang_timeout_s,
        on_report=on_report,
        on_beat=on_beat,
        scratch=assignment.scratch,
        data=dict.fromkeys(apart, assignment.location.parent()[0].place),
    )


def sum_up(case: Case) -> None:
    case.summary = summarize(case)
    case.scores, case.stragglers = stragglers.scores(case), stragglers.stragglers(case)
    case.warnings = warnings_for(case)


def modules_to_preload(entry: str, config: Config) -> list[str]:
    """List the modules that the agents import once, for all their ranks."""
    entries = [entry, config.strategy_spec.entry, entry_of(config.client_spec)]
    engine = config.engine_spec
    if not engine.safe_imports or (engine.imports_cleanly_on_cpu and config.device == "cpu"):
        entries.append(config.engine_entry)
    entries += engine.safe_imports
    if config.engine_spec.is_collective and config.client_spec.dcp_storage:
        entries.append(config.client_spec.dcp_storage)
    optimizers = ["torch._dynamo"] if config.compute == "train" else []
    return [each.partition(":")[0] for each in entries] + optimizers
