"""Send the same bytes through the storage alone, the client, the engine and the strategy."""

import statistics
from contextlib import suppress

from msgspec import structs

from ckptbench.analysis.comparison.rounds import in_turn
from ckptbench.analysis.figures.bottleneck import share_of_cores
from ckptbench.analysis.schema import Case, Evidence, Rung, Tunables
from ckptbench.commands.diagnose.curve import Curve
from ckptbench.commands.diagnose.experiments import PLAIN, is_plain
from ckptbench.commands.diagnose.lab import Lab, TrialFailed, TrialResult, mean_rate, ratio_of
from ckptbench.errors import UsageError
from ckptbench.planning.cases import CasePlan
from ckptbench.specs.stores import clients_of
from ckptbench.specs.strategies import SYNC
from ckptbench.units import MB

# An engine's first pilot trial gets this share of the payload.
_PILOT_SHARE = 1 / 16
# A second pilot is at least this many times as large as the first.
_LEAST_GROWTH = 2


class Ladder:
    """Each rung adds one layer to the rung before it, and the top rung is the user's own case."""

    def __init__(self, lab: Lab, curve: Curve, start: Tunables, size_bytes: float) -> None:
        self._lab, self._curve, self._start = lab, curve, start
        self._plain_rate = curve.rate_at(curve.connections)
        self._pilot: TrialResult | None = None
        config = lab.experiments.start.config
        if not is_plain(config):
            size_bytes = self._size_by_pilots(size_bytes)
        self.size_bytes = size_bytes
        self._plans = self._rungs()
        self._top = list(self._plans)[-1]
        self._trials: dict[str, list[TrialResult]] = {name: [] for name in self._plans}

    @property
    def top(self) -> list[TrialResult]:
        """The trials of the user's own case."""
        return self._trials[self._top]

    @property
    def top_case(self) -> Case:
        """The user's own case, with the saves of all its rounds."""
        saves = [save for trial in self.top for save in trial.case.saves]
        return structs.replace(self.top[-1].case, saves=saves)

    def climb(self) -> None:
        """Measure one round of all rungs, the user's own first."""
        for name in in_turn(list(self._plans)[::-1], len(self.top)):
            expected_rate = self._plain_rate
            if self._pilot and name in ("engine", "strategy"):
                expected_rate = self._pilot.payload_rate
            try:
                trial = self._lab.measure(self._plans[name], expected_rate=expected_rate, keep=True)
                self._trials[name].append(trial)
            except (TrialFailed, UsageError) as error:
                if name != "storage":
                    raise
                self._lab.tell(f"the storage alone is left out: {error}")
                del self._plans[name]

    def add_to(self, evidence: Evidence, phase: str) -> None:
        """Add the rungs' rates, their ratios and the CPU use to a phase's evidence."""
        trials, plans = self._trials, self._plans
        if not (client := trials["client"]):
            return
        evidence.ladder = [
            Rung(name=name, what=self._label(name), mb_s=mean_rate(trials[name], phase) / MB)
            for name in plans
            if trials[name]
        ]
        if self._top != "client":
            evidence.engine_cost = ratio_of(client, self.top, phase)
            evidence.engine_cost_at_full_size = self._cost_at_full_size(phase)
        if "storage" in plans and plans["storage"].config.client != plans["client"].config.client:
            evidence.client_cost = ratio_of(trials["storage"], client, phase)
        rank_cpus, host_cpus = [], []
        for trial in client:
            for sample in getattr(trial.case, f"{phase}s"):
                slowest = max(sample.ranks, key=lambda rank: rank.done_s)
                rank_cpus.append(slowest.cpu_s / slowest.done_s)
                host_cpus.append(share_of_cores(trial.case, sample.ranks))
        evidence.rank_cpu = statistics.median(rank_cpus)
        evidence.host_cpu = statistics.median(host_cpus)

    def _rungs(self) -> dict[str, CasePlan]:
        """Plan the rungs that the user's case has, from the lowest to the top."""
        experiments, start, size_bytes = self._lab.experiments, self._start, self.size_bytes
        config = experiments.start.config
        client = experiments.plain("client", start, size_bytes)
        plans = {"storage": self._storage_alone(client.work.payload_bytes()), "client": client}
        if not config.engine_spec.is_ceiling:
            plans["engine"] = experiments.own("engine", start | {"strategy": SYNC.name}, size_bytes)
        if not config.strategy_spec.blocks:
            plans["strategy"] = experiments.own("strategy", start, size_bytes)
        return plans

    def _storage_alone(self, payload_bytes: int) -> CasePlan:
        """Plan the lowest rung, with the lightest client and as many connections as help."""
        experiments, curve = self._lab.experiments, self._curve
        count = max(curve.knee(), curve.connections)
        alone = self._start | {"device": "cpu", "client": self._lightest_client()}
        alone["concurrency"] = count
        each_bytes = payload_bytes // experiments.ranks // count
        if count > curve.connections and each_bytes < curve.traffic(self._start).request_bytes:
            # So little data would be through before the connections were up to speed.
            files = curve.files_for(count, curve.rate_at(count), experiments.ranks)
            return experiments.equal_files("storage", alone, *files)
        return experiments.plain("storage", alone, self.size_bytes)

    def _lightest_client(self) -> str:
        """Name a light client that can run this case, or else the user's own."""
        experiments = self._lab.experiments
        config = experiments.start.config
        for client in clients_of(config.store_kind):
            with suppress(UsageError):
                if client.is_light:
                    experiments.own("", PLAIN | {"client": client.name}, self._lab.most_bytes)
                    return client.name
        return config.client_spec.name

    def _size_by_pilots(self, wanted_bytes: float) -> float:
        """Find how much of the wanted payload the engine can move in the time of a trial.

        An engine may be far slower than the storage, so it first gets a small trial.
        """
        lab, size_bytes = self._lab, wanted_bytes * _PILOT_SHARE
        pilot = self._pilot = lab.measure(lab.experiments.own("pilot", self._start, size_bytes))
        if (growth := lab.longest_s / pilot.longer_s) >= 1 / _PILOT_SHARE:
            return wanted_bytes
        # A second size tells a fixed time from one that grows with the payload.
        pilot_bytes, size_bytes = size_bytes, size_bytes * max(growth, _LEAST_GROWTH)
        larger = lab.measure(lab.experiments.own("pilot", self._start, size_bytes))
        per_byte_s = max(larger.longer_s - pilot.longer_s, 1e-9) / (size_bytes - pilot_bytes)
        spare_s = max(lab.longest_s - larger.longer_s, larger.longer_s / 2)
        return min(size_bytes + spare_s / per_byte_s, wanted_bytes)

    def _cost_at_full_size(self, phase: str) -> float | None:
        """Project how many times as long as plain files the engine takes for the whole checkpoint.

        Its fixed time weighs less there, so this extrapolates linearly from the pilot and the rung.
        """
        pilot, full_bytes = self._pilot, self._lab.experiments.full_bytes
        if not (pilot and self.top and pilot.case.payload_bytes < self.size_bytes < full_bytes):
            return None
        size_bytes = self.top[0].case.payload_bytes
        seconds = statistics.median(trial.seconds(phase) for trial in self.top)
        grown_bytes = max(size_bytes - pilot.case.payload_bytes, 1)
        per_byte_s = max(seconds - pilot.seconds(phase), 0) / grown_bytes
        copies = self.top[0].moved_bytes(phase) / max(size_bytes, 1)
        plain_s = copies * full_bytes / mean_rate(self._trials["client"], phase)
        return (seconds + per_byte_s * (full_bytes - size_bytes)) / plain_s

    def _label(self, rung: str) -> str:
        """Name the settings that tell a rung from the others."""
        config = self._plans[rung].config
        if rung in ("engine", "strategy"):
            return f"{config.engine}, {config.strategy}"
        client = "" if config.store_kind.is_file_system else f"{config.client}, "
        count = self._curve.connections if rung == "client" else config.concurrency
        return f"{client}{count} in flight"
