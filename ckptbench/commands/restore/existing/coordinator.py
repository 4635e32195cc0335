"""Load a user's files in each way, in turns. Nothing is written there."""

from collections.abc import Hashable
from dataclasses import replace
from importlib.util import find_spec

import msgspec

from ckptbench.analysis.comparison.rounds import in_turn
from ckptbench.analysis.figures.traffic import delivered_bytes
from ckptbench.analysis.schema import Case, Load, StorageInfo
from ckptbench.checkpoints.steps import damaged
from ckptbench.commands.restore.existing.agreement import Agreement
from ckptbench.commands.restore.existing.damage import check_whole
from ckptbench.commands.restore.existing.discovery import Existing, find_existing, versions_of
from ckptbench.commands.restore.existing.plan import (
    PlannedRead,
    check_options,
    engine_of,
    is_bounded,
    most_ranks,
    plan_reads,
)
from ckptbench.errors import CkptbenchError, DataError
from ckptbench.launch.assignment import ReadAssignment, ReadSample, seating_of
from ckptbench.planning.repeat import reach_options, schedule_options
from ckptbench.planning.request import Request
from ckptbench.planning.secrets import rewritten
from ckptbench.planning.targets import Target
from ckptbench.runner.case_builder import CaseBuilder
from ckptbench.runner.ranks import modules_to_preload, sum_up
from ckptbench.runner.runner import Runner
from ckptbench.runner.shared_storage_check import prove_shared
from ckptbench.specs.engines import engine_spec
from ckptbench.specs.storesettings import TransferSettings
from ckptbench.transfer.coordinator_store import (
    be_patient,
    coordinator_store,
    refusing,
    unless_stalled,
)
from ckptbench.transfer.store import OpenStore
from ckptbench.workloads.filenames import is_training_state

_ENTRY = "ckptbench.rank.existing.loop:main"
_DCP_MODULE = "ckptbench.rank.existing.dcpfolder"


def restore_existing(
    location: Target, settings: TransferSettings, request: Request, runner: Runner
) -> None:
    check_options(request.settings)
    found = find_existing(location, settings, request.settings.get("read_as"))
    if found.note:
        runner.observer.notice(f"{location.shown}: {found.note}")
    with coordinator_store(found.location, settings) as store:
        with refusing(found.location):
            loads = _Loads(found, store, request, runner)
        be_patient(store)
        runner.start_fleet(most_ranks(request.settings) or runner.launcher.size or 1)
        plan = plan_reads(found, request, runner.capacity(), runner.fleet)
        for notice in plan.notices:
            runner.observer.notice(notice)
        config, proof = plan.cases[0].config, next(iter(found.sizes))
        prove_shared(runner.fleet, config, found.location, proof, may_write=False)
        runner.expected_cases = plan.loads * len(plan.cases)
        cases = [loads.new_case(each, plan.loads) for each in plan.cases]
        for number in range(plan.loads):
            for case in in_turn(cases, number):
                if case.status == "ok":
                    loads.measure(case, number + 1)
                if case.exit_code == DataError.exit_code:
                    return


class _Loads:
    def __init__(self, found: Existing, store: OpenStore, request: Request, runner: Runner) -> None:
        self._found, self._store, self._request, self._runner = found, store, request, runner
        self._agreement = Agreement()
        self._storage = unless_stalled(store, store.backend.describe)
        self._versions = self._versions_now()
        self._unchecked_files = unless_stalled(store, lambda: check_whole(store, found))
        engine = engine_spec(engine_of(found.sizes))
        is_safetensors = engine.has_load_methods and bool(store.file_system)
        self._uses_safetensors = bool(store.file_system and find_spec("safetensors"))
        if is_safetensors and not self._uses_safetensors:
            runner.observer.notice(
                "safetensors is not installed, so ckptbench reads the same bytes in its place; "
                "pip install 'ckptbench[safetensors]' measures the real one"
            )

    def new_case(self, plan: PlannedRead, loads: int) -> Case:
        found = self._found
        options = plan.chosen | schedule_options(self._request.invocation)
        return Case(
            id=plan.id,
            config=replace(plan.config, iterations=loads),
            options=options | reach_options(found.location, self._storage.endpoint),
            location=found.location.shown,
            storage=self._storage,
            payload_bytes=sum(found.sizes.values()),
            files=len(found.sizes),
            reading=found.note or None,
            is_of_users_files=True,
            has_training_state=any(map(is_training_state, found.sizes)),
            unchecked_files=self._unchecked_files,
        )

    def measure(self, case: Case, number: int) -> None:
        with self._runner.running_case(case, samples=1):
            try:
                self._run_ranks(case, number)
            except CkptbenchError:
                self._check_unchanged(case)  # A mapped file that shrinks kills its reader.
                raise
            finally:
                sum_up(case)
            self._check_unchanged(case)
        self._runner.observer.result_so_far(self._runner.result)

    def _run_ranks(self, case: Case, number: int) -> None:
        fleet, config, between = self._runner.fleet, case.config, self._request.invocation.between
        case.is_bounded = is_bounded(config, self._found.sizes, fleet)
        builder = CaseBuilder(case, number, self._runner.observer)
        assignment = ReadAssignment(
            config=config,
            location=rewritten(self._found.location, fleet.secrets.conceal),
            sizes=self._found.sizes,
            seating=seating_of(fleet.hosts_of(config.ranks)),
            between=between and fleet.secrets.conceal(between),
            elapsed_s=case.elapsed_s,
            is_bounded=case.is_bounded,
            uses_safetensors=self._uses_safetensors,
        )

        def receive(body: bytes) -> None:
            sample, checksums = msgspec.structs.astuple(msgspec.json.decode(body, type=ReadSample))
            problems = sample.problems or self._agreement.differences(config, checksums)
            _complete(sample.load, sample.storage, assignment, agrees=not problems)
            builder.add(sample)
            if problems:
                raise damaged(case.location, problems)

        reader = (
            config if config.engine_spec.reads_users_files else replace(config, engine="native")
        )
        of_dcp = [_DCP_MODULE] if config.engine_spec.reads_users_files else []
        fleet.run(
            _ENTRY,
            msgspec.json.encode(assignment),
            ranks=config.ranks,
            preload=[*modules_to_preload(_ENTRY, reader), *of_dcp],
            hang_timeout_s=config.hang_timeout_s,
            on_report=receive,
            on_beat=builder.hear,
        )

    def _versions_now(self) -> dict[str, Hashable]:
        return unless_stalled(self._store, lambda: versions_of(self._store, self._found.sizes))

    def _check_unchanged(self, case: Case) -> None:
        now = self._versions_now()
        changed = {
            name: "it changed while it was loaded" if now[name] else "it is gone"
            for name, version in self._versions.items()
            if now[name] != version
        }
        if changed:
            raise damaged(case.location, changed)


def _complete(
    load: Load, storage: StorageInfo, assignment: ReadAssignment, *, agrees: bool
) -> None:
    """`storage` is as the ranks opened it. The coordinator's own would claim direct I/O."""
    load.agree = agrees
    load.delivered_bytes = delivered_bytes(load.ranks, assignment.config, storage, assignment.hosts)
    load.read_bytes = load.delivered_bytes
