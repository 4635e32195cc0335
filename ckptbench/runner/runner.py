"""The runner: it opens the fleet and the targets, admits a case, measures it and cleans up.

`run`, `restore`, `drill` and `diagnose` are its callers.
"""

import math
import shutil
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import Any, Self

import msgspec
from msgspec import structs

from ckptbench.analysis.resultfile import cut_short
from ckptbench.analysis.schema import Case, OneStream
from ckptbench.analysis.warnings import GPU_UNUSABLE, NARROW_STRIPES, ONE_FILE, add_warning
from ckptbench.checkpoints.marker import MARKER, RUN_PREFIX
from ckptbench.errors import CkptbenchError, StorageError
from ckptbench.launch.assignment import Assignment, Choice, OwnFolders, seating_of
from ckptbench.launch.fleet import Fleet
from ckptbench.launch.launcher import Launcher
from ckptbench.planning.cases import Capacity, CasePlan
from ckptbench.planning.needs import Needs, needs_of, over_rounds
from ckptbench.planning.request import Request
from ckptbench.planning.retained_deletes import StayingData
from ckptbench.planning.targets import Target
from ckptbench.runner import adapting, preflight, sandbox
from ckptbench.runner.calibration import calibrate
from ckptbench.runner.failures import failing, new_result, noting_failures, record_failure
from ckptbench.runner.filetrial import one_file_limit
from ckptbench.runner.observer import Observer
from ckptbench.runner.onestream import one_stream
from ckptbench.runner.ranks import execute, new_case, sum_up
from ckptbench.runner.runfolder import RunFolder
from ckptbench.runner.shared_storage_check import prove_shared
from ckptbench.runner.striping import narrowness

_HAND_OVER_EVERY_S = 15


class Runner:
    """Runs one command's cases. Whatever goes wrong inside its `with` block ends up in `result`."""

    fleet: Fleet

    def __init__(
        self, command: str, request: Request, observer: Observer, launcher: Launcher
    ) -> None:
        self.result = new_result(command, request)
        self.observer, self.launcher, self._request = observer, launcher, request
        self.expected_cases = 1
        """How many measurements the progress counts up to."""
        self.deadline_s = math.inf
        """On the monotonic clock, when its targets stop waiting for the storage."""
        self._started_cases = 0
        self._hand_over_s = time.monotonic() + _HAND_OVER_EVERY_S
        self._unused_gpus: str | None = None
        self._stack, self._targets, self._agents = ExitStack(), ExitStack(), ExitStack()
        self._folders: dict[str, RunFolder | CkptbenchError] = {}
        self._unshared: dict[RunFolder, frozenset[int] | CkptbenchError] = {}
        """The hosts that see another folder than the coordinator does."""
        self._kept_bytes: Counter[str | None] = Counter()
        """By mount, what the admitted cases will leave there."""
        self._told_of_leftovers: set[RunFolder] = set()
        self._one_file_limits: dict[object, str | None] = {}
        self._choices: dict[tuple[str, str], Choice] = {}
        self._streams: dict[str, OneStream | None] = {}

    def __enter__(self) -> Self:
        for context in (noting_failures(self.result), self._targets, self._agents):
            self._stack.enter_context(context)
        return self

    def __exit__(self, *failure: Any) -> bool | None:
        return self._stack.__exit__(*failure)

    def start_fleet(self, ranks: int | None) -> None:
        """Start new agents, in place of any others. Returns while they load torch."""
        self._agents.close()
        self.fleet = self._agents.enter_context(self.launcher.fleet(ranks))

    def capacity(self) -> Capacity:
        """Wait for the agents, which alone know the GPUs."""
        self.result.environment = self.fleet.environment()
        capacity = preflight.capacity_of(self.fleet, self.launcher, self._request)
        if self._request.settings.get("device", "auto") == "auto":
            self._unused_gpus = preflight.unused_gpus(self.fleet)
        if self._unused_gpus:
            self.observer.notice(
                f"measuring on the CPU, as no GPU can be used: {self._unused_gpus}"
            )
        return capacity

    def open_target(self, plan: CasePlan, adopt: str | None = None) -> RunFolder:
        """Make the run's folder on a case's target, or `adopt` one. Each target is tried once."""
        if plan.target.name not in self._folders:
            try:
                self._folders[plan.target.name] = self._open_folder(plan, adopt)
            except CkptbenchError as error:
                self._folders[plan.target.name] = error
        if isinstance(folder := self._folders[plan.target.name], CkptbenchError):
            raise folder
        return folder

    def admit(self, plan: CasePlan, *, prove: bool = True) -> None:
        """Raise unless the hosts and the target can hold a case, and all hosts see that target."""
        folder, needs = self.open_target(plan), needs_of(plan.config, plan.work)
        needs = over_rounds(needs, plan.config, self._request.invocation.rounds)
        preflight.check_hosts(plan.config, needs, self.fleet)
        if prove:
            self._prove_shared(plan, folder)
        preflight.check_staging(plan.config, needs, self.fleet)
        if not folder.adopted:
            self._check_space(plan, needs, folder)

    def admit_all(self, plans: Sequence[CasePlan]) -> list[CasePlan]:
        """Return the cases that can run. The others enter the result as failed, right now."""
        admitted, refused = [], []
        for plan in plans:
            try:
                self.admit(plan)
                self.admit_leftovers([each for each in plans if each.target == plan.target])
                admitted.append(plan)
            except CkptbenchError as error:
                refused.append(self._case_of(plan))
                record_failure(refused[-1], error)
        if admitted:
            for case in refused:
                self.observer.case_ended(case)
        self.expected_cases = len(admitted)
        return admitted

    def admit_leftovers(self, plans: Sequence[CasePlan]) -> None:
        """Say how much these cases leave on a target that keeps deleted data. Refuse too much."""
        folder, invocation = self.open_target(plans[0]), self._request.invocation
        if not folder.keeps_deleted or folder in self._told_of_leftovers:
            return
        if leftovers := StayingData(plans, invocation.rounds):
            preflight.check_leftovers(leftovers, folder, invocation, self.observer.notice)
            self._told_of_leftovers.add(folder)

    def measure(self, plan: CasePlan) -> Case:
        """Save and load an admitted case, and clean up. To measure it again adds to its samples."""
        config, folder = plan.config, self.open_target(plan)
        loads = config.iterations if config.has_loads else 0
        try:
            with self.running(plan, config.warmup + config.iterations + loads) as case:
                location = folder.add_case(plan.folder, case)
                if config.adapts:
                    plan = self._adapted(plan, location)
                    case.config = plan.config
                assignment = self.assignment(plan, location, elapsed_s=case.elapsed_s)
                if case.saves:
                    assignment = _going_on(assignment, case)
                if narrow := narrowness(plan.work, folder.storage):
                    add_warning(case, NARROW_STRIPES, narrow)
                self.execute(case, assignment)
                self._try_several_files(plan, case, location)
                self._try_one_stream(plan, case, location)
                if config.calibrate:
                    calibrate(case, assignment, self.fleet)
        finally:
            self.observer.result_so_far(self.result)
        outages = len(case.outages)
        folder.settle(plan.folder)
        if len(case.outages) > outages:
            sum_up(case)
        return case

    def execute(self, case: Case, assignment: Assignment) -> None:
        execute(case, assignment, self.fleet, self.observer, partial(self._hand_over_in_time, case))

    def running(self, plan: CasePlan, samples: int) -> AbstractContextManager[Case]:
        return self.running_case(self._case_of(plan), samples)

    @contextmanager
    def running_case(self, case: Case, samples: int) -> Iterator[Case]:
        """Show a case as running. A failure inside this ends that case alone."""
        if all(each is not case for each in self.result.cases):
            self._enter(case)
        self._started_cases += 1
        self.observer.case_started(case, self._started_cases, self.expected_cases, samples)
        with failing(case, self.observer):
            yield case

    def assignment(self, plan: CasePlan, location: Target, **more: Any) -> Assignment:
        """Describe a case to the ranks."""
        own_folders, folder = None, self._folders.get(plan.target.name)
        run_id = self.result.run_id
        if isinstance(folder, RunFolder):
            run_id = folder.marker.run_id
            hosts = self._unshared.get(folder)
            if isinstance(hosts, frozenset) and hosts:
                marker = msgspec.json.encode(folder.marker).decode()
                own_folders = OwnFolders(hosts, {MARKER: marker})
        return Assignment(
            config=plan.config,
            location=location,
            work=plan.work,
            engine_code=plan.engine_code,
            scratch=plan.scratch(run_id),
            seating=seating_of(self.fleet.hosts_of(plan.config.ranks)),
            own_folders=own_folders,
            between=self._request.invocation.between,
            **more,
        )

    def _adapted(self, plan: CasePlan, location: Target) -> CasePlan:
        """Cases that move the same files on one target share one search, as do their rounds."""
        key = plan.target.name, plan.digest
        if key not in self._choices:
            self._choices[key] = adapting.search(self.assignment(plan, location), self.fleet)
        return replace(plan, config=adapting.with_choice(plan.config, self._choices[key]))

    def _try_several_files(self, plan: CasePlan, case: Case, location: Target) -> None:
        """Warn if the target writes one file much more slowly than several.

        Only `run` tries this. A diagnosis has experiments of its own for it, and a time limit.
        """
        key = plan.target.name, plan.config.concurrency, plan.digest, plan.config.engine
        if self.result.command == "run" and key not in self._one_file_limits:
            with suppress(StorageError):  # The case itself has gone well.
                self._one_file_limits[key] = one_file_limit(plan.config, plan.work, location)
        if limit := self._one_file_limits.get(key):
            add_warning(case, ONE_FILE, limit)

    def _try_one_stream(self, plan: CasePlan, case: Case, location: Target) -> None:
        """Measure each target once with one stream, in a run that sets several side by side."""
        if self.result.command != "run" or len(self._folders) < 2:
            return
        name = plan.target.name
        if name not in self._streams:
            self._streams[name] = None
            with suppress(StorageError):  # The case itself has gone well.
                self._streams[name] = one_stream(plan.config, location, case.payload_bytes)
        case.one_stream = self._streams[name]

    def _hand_over_in_time(self, case: Case) -> None:
        """Have the result so far saved every now and then, in case this process is killed."""
        if time.monotonic() > self._hand_over_s:
            sum_up(case)
            cases = [cut_short(each) if each is case else each for each in self.result.cases]
            self.observer.result_so_far(structs.replace(self.result, cases=cases))
            self._hand_over_s = time.monotonic() + _HAND_OVER_EVERY_S

    def _case_of(self, plan: CasePlan) -> Case:
        known = (case for case in self.result.cases if case.id == plan.id)
        return next(known, None) or self._enter(new_case(plan))

    def _enter(self, case: Case) -> Case:
        self.result.cases.append(case)
        if self._unused_gpus:
            add_warning(case, GPU_UNUSABLE, self._unused_gpus.rstrip("."))
        return case

    def _open_folder(self, plan: CasePlan, adopt: str | None) -> RunFolder:
        target, notice = plan.target, self.observer.notice
        if target.sandbox:
            server = sandbox.server_for(target.kind).name
            notice(f"starting a temporary {server} server, which measures no cloud")
            target = self._targets.enter_context(sandbox.serve(target))
        # Two names for one place would share a marker, and clean up each other's cases.
        for folder in self._folders.values():
            if isinstance(folder, RunFolder) and folder.is_at(target):
                return folder
        run_id = (adopt or self.result.run_id).removeprefix(RUN_PREFIX)
        return self._targets.enter_context(
            RunFolder(
                target, plan.config, run_id, notice, adopt=bool(adopt), deadline_s=self.deadline_s
            )
        )

    def _prove_shared(self, plan: CasePlan, folder: RunFolder) -> None:
        """Ask the hosts once, and give every case the same answer."""
        if folder not in self._unshared:
            place = folder.target.child(folder.name)
            try:
                hosts = prove_shared(self.fleet, plan.config, place, MARKER, may_write=True)
                self._unshared[folder] = hosts
            except CkptbenchError as error:
                self._unshared[folder] = error
        if isinstance(answer := self._unshared[folder], CkptbenchError):
            raise answer

    def _check_space(self, plan: CasePlan, needs: Needs, folder: RunFolder) -> None:
        config, mount = plan.config, folder.storage.mount_point
        if plan.target.sandbox:
            scratch = sandbox.scratch_folder()
            preflight.check_space(needs, shutil.disk_usage(scratch).free, scratch)
        elif (free_bytes := folder.storage.free_bytes) is not None:
            if config.node_local:
                free_bytes *= len(set(self.fleet.hosts_of(config.ranks)))
            preflight.check_space(needs, free_bytes - self._kept_bytes[mount], plan.target.shown)
            if config.keep_data:
                self._kept_bytes[mount] += needs.space_bytes


def _going_on(assignment: Assignment, case: Case) -> Assignment:
    """Make it the next round of a case, whose kept checkpoints retention still counts."""
    last = case.saves[-1]
    retained = [save.step for save in case.retained_saves] if case.kept else []
    return structs.replace(
        assignment, first_step=last.step + 1, round=last.round + 1, retained=retained
    )
