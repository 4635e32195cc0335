"""A lab for `diagnose` whose trials are worked out from a model, on a clock of their own.

Only the runner is replaced. The planner, the lab and everything above them are the real ones.
"""

import math
import random
from dataclasses import dataclass
from types import SimpleNamespace

from ckptbench.analysis.schema import Case, Load, RankLoad, RankSave, Result, Save
from ckptbench.commands.diagnose.experiments import Experiments
from ckptbench.commands.diagnose.lab import Clock, Lab, OutOfTime
from ckptbench.commands.diagnose.request import as_diagnosis
from ckptbench.errors import DataError, UsageError
from ckptbench.planning.cases import Capacity, Planner
from ckptbench.planning.request import diagnose_options, parse_request
from ckptbench.runner.observer import Observer, Progress

SET_UP_S = 0.3
"""What a trial takes beside its saves and loads."""
HEARTBEAT_S = 0.5


@dataclass(frozen=True, kw_only=True)
class Storage:
    """A store, and the way to it. Rates are in bytes a second."""

    total_rate: float = 10e9
    host_rate: float = math.inf
    connection_rate: float = math.inf
    load_connection_rate: float | None = None
    """It replaces `connection_rate` for loads."""
    latency_s: float = 0.0
    request_cpu_s: float = 0.0
    """A rank has one core for this. A light client needs a quarter of it."""
    engine_rate: float = math.inf
    """The rate of each thread of an engine other than `native`."""
    engine_fixed_s: float = 0.0
    noise: float = 0.0
    """The standard deviation of the log of a trial's time."""
    credit_s: float = math.inf
    """From this moment on, `rate_without_credit` replaces `total_rate`."""
    rate_without_credit: float = math.inf
    most_connections: float = math.inf
    """A trial with more fails."""
    most_bytes: float = math.inf
    """A trial with a larger payload is not admitted."""
    corrupts: bool = False

    def seconds(self, phase, config, files, hosts=1, now_s=0.0):
        """Work out a save's or load's time without noise. `files` are one rank's (count, size)."""
        requests = _requests(files, config.part_size_bytes)
        count = sum(number for number, _ in requests)
        rank_bytes = sum(number * size_bytes for number, size_bytes in requests)
        connection_rate = self.connection_rate
        if phase == "load" and self.load_connection_rate:
            connection_rate = self.load_connection_rate
        total_rate = self.total_rate if now_s < self.credit_s else self.rate_without_credit
        waves = math.ceil(count / config.concurrency)
        seconds = max(
            waves * (self.latency_s + rank_bytes / count / connection_rate),
            config.ranks * rank_bytes / min(total_rate, hosts * self.host_rate),
            self.cpu_s(config, files),
        )
        if config.engine == "native":
            return seconds
        threads = config.dcp_threads or 1
        return self.engine_fixed_s + max(seconds, rank_bytes / self.engine_rate / threads)

    def cpu_s(self, config, files):
        """Work out the CPU time of one rank's save or load."""
        requests = _requests(files, config.part_size_bytes)
        each_s = self.request_cpu_s / 4 if config.client_spec.is_light else self.request_cpu_s
        return each_s * sum(number for number, _ in requests)


def _requests(files, part_bytes):
    """Cut files into parts. Both are given as (count, size)."""
    parts = [(count * (size // part_bytes), part_bytes) for count, size in files]
    rests = [(count, size % part_bytes) for count, size in files if size % part_bytes]
    return parts + rests


def _files_of(plan):
    if plan.config.engine == "native":
        return [(group.count, group.size_bytes) for group in plan.work.groups]
    return [(1, plan.work.payload_bytes() // plan.config.ranks)]


class Simulation:
    """It stands in for the runner of its `lab`. `options` are those of the command."""

    def __init__(self, storage, *, seed=0, time_limit_s=300, hosts=1, **options):
        self.storage, self.now_s = storage, 0.0
        self.plans = []
        """Those of all trials so far."""
        self.result = Result(run_id="simulated", started_at="2026-01-31T12:00:00Z", cases=[])
        self.fleet = SimpleNamespace(hosts_of=self._hosts_of)
        self._random = random.Random(seed)
        usual = {"target": "s3://bucket", "workload": "gb", "ranks": hosts, "device": "cpu"}
        request = as_diagnosis(parse_request(usual | options, diagnose_options()))
        self._experiments = Experiments(Planner(request, one_case=True), Capacity())
        self._ranks_per_host = self._experiments.ranks // hosts
        self._clock = Clock(Observer(), time_limit_s, lambda: self.now_s)
        self.lab = Lab(self, self._clock, self._experiments)

    def true_rate(self, phase, settings):
        """Work out the rate of the user's whole checkpoint with these settings, without noise."""
        plan = self._experiments.own("truth", settings, math.inf)
        return plan.work.payload_bytes() / self._seconds(phase, plan)

    def open_target(self, plan):
        store = SimpleNamespace(in_order=False, file_system=None)
        return SimpleNamespace(store=store, longest_wait_s=0.0)

    def admit(self, plan):
        if plan.work.payload_bytes() > self.storage.most_bytes:
            raise UsageError("the payload does not fit")

    def measure(self, plan):
        """Add a round to the plan's case, as the runner does."""
        self.plans.append(plan)
        case = self._case_of(plan)
        try:
            self._pass(SET_UP_S)
            if self.storage.corrupts:
                case.status, case.exit_code, case.error = "failed", DataError.exit_code, "differs"
            elif plan.config.concurrency > self.storage.most_connections:
                case.status, case.exit_code, case.error = "failed", 3, "too many connections"
            else:
                self._add_round(case, plan)
        except OutOfTime:
            case.status, case.exit_code, case.error = "failed", 3, "out of time"
        return case

    def _hosts_of(self, ranks):
        return [rank // self._ranks_per_host for rank in range(ranks)]

    def _case_of(self, plan):
        for case in self.result.cases:
            if case.id == plan.id:
                return case
        case = Case(id=plan.id, config=plan.config, payload_bytes=plan.work.payload_bytes())
        self.result.cases.append(case)
        return case

    def _add_round(self, case, plan):
        """The iterations of a trial share their luck, so that only more rounds average it out."""
        config = plan.config
        number = case.saves[-1].round + 1 if case.saves else 1
        save_luck, load_luck = (self._random.lognormvariate(0, self.storage.noise) for _ in "sl")
        common = {
            "rank": 0,
            "start_s": 0,
            "payload_bytes": case.payload_bytes // config.ranks,
            "cpu_s": self.storage.cpu_s(config, _files_of(plan)),
            "requests": 1,
            "retries": 0,
        }
        for step in range(config.warmup + config.iterations):
            seconds = self._pass(save_luck * self._seconds("save", plan))
            own = {"stall_s": seconds, "snapshot_s": 0, "backpressure_s": 0, "stored_bytes": 1}
            ranks = [RankSave(done_s=seconds, **common, **own)]
            times = {"stall_s": seconds, "save_s": seconds, "warmup": step < config.warmup}
            case.saves.append(Save(step=step, round=number, ranks=ranks, **times))
        for step in range(config.iterations):
            seconds = self._pass(load_luck * self._seconds("load", plan))
            own = {"read_bytes": 1, "device_read_bytes": 1, "cached_bytes": 0}
            ranks = [RankLoad(done_s=seconds, **common, **own)]
            case.loads.append(
                Load(step=step, round=number, load_s=seconds, verified=True, ranks=ranks)
            )

    def _seconds(self, phase, plan):
        hosts = len(set(self._hosts_of(plan.config.ranks)))
        return self.storage.seconds(phase, plan.config, _files_of(plan), hosts, self.now_s)

    def _pass(self, seconds):
        """Move the clock on, and report progress meanwhile, which lets the lab end the trial."""
        end_s = self.now_s + seconds
        while self.now_s < end_s:
            self.now_s = min(self.now_s + HEARTBEAT_S, end_s)
            self._clock.progressed(Progress("saving"))
        return seconds
