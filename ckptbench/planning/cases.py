"""Expand a request into cases: one for each point of the sweep, with every default resolved."""

import dataclasses
import hashlib
import itertools
import math
import os
import re
import secrets
import tempfile
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import msgspec

from ckptbench import host
from ckptbench.errors import UsageError
from ckptbench.options.option import option_name
from ckptbench.planning.adapting import adapts
from ckptbench.planning.clients import checked_client, usual_client
from ckptbench.planning.config import DRILL_FIELDS, SETTINGS, Config
from ckptbench.planning.division import divided_work
from ckptbench.planning.enginecode import EngineChoice, EngineCode, choose_engines
from ckptbench.planning.ignored import ignored_options
from ckptbench.planning.methods import for_engine
from ckptbench.planning.repeat import Options, schedule_options, setting_options
from ckptbench.planning.replay import base_models, replay_notices, replays, subset_of_a_large_job
from ckptbench.planning.request import Request
from ckptbench.planning.targets import Target, resolve_targets
from ckptbench.planning.tuning import default_concurrency, part_size_bytes
from ckptbench.redaction import redact_url
from ckptbench.specs.engines import NATIVE, engine_spec, is_option_of_another
from ckptbench.specs.method import Method
from ckptbench.specs.stores import has_choice_of_client
from ckptbench.specs.strategies import DEFAULT_STRATEGIES, STRATEGIES, SYNC
from ckptbench.units import MIB, counted, exact_size
from ckptbench.workloads import mlperf
from ckptbench.workloads.catalog import load_workload
from ckptbench.workloads.fullsize import FullSize, full_size
from ckptbench.workloads.kinds import AnyWork, Workload
from ckptbench.workloads.model import ModelWork
from ckptbench.workloads.shape import DIVIDING_FIELDS, MAX_SEED, MODEL_FIELDS, SHAPING_FIELDS
from ckptbench.workloads.stackwork import StackWork

MAX_CASES = 1000
SANDBOX_SIZE_BYTES = 16 * MIB
SANDBOX_KEEP_LAST = 2
_DURATION_KEEP_LAST = 2

_ALWAYS_IN_ID = ("workload", "engine", "strategy", "ranks")
_DECIDED = "decided by the job"
"""In a point, the fields that a replayed job has set. They count as chosen."""


@dataclass(frozen=True)
class CasePlan:
    id: str
    config: Config
    target: Target
    work: AnyWork
    engine_code: EngineCode | None = None
    reading: str | None = None
    workload: Workload | None = None
    """`None` where the work comes from a manifest."""
    chosen: Options = dataclasses.field(default_factory=dict)
    """The options that the user gave for it. Its other settings follow from these."""

    @property
    def full_size(self) -> FullSize | None:
        return full_size(self.workload, self.config) if self.workload else None

    @property
    def folder(self) -> str:
        """The id as a folder's name that every store and shell takes as it is."""
        safe = re.sub(r"[^A-Za-z0-9._-]+", "_", self.id).lstrip(".")
        if safe == self.id and len(safe) <= 200:
            return safe
        return f"{safe[:200]}-{hashlib.sha256(self.id.encode()).hexdigest()[:6]}"

    def scratch(self, run_id: str) -> str:
        """Name the case's folder within `--staging-dir`. The name is empty unless it stages."""
        if not (self.config.strategy_spec.stages and self.config.staging_dir):
            return ""
        return f"{self.config.staging_dir}/{staging_folder(run_id)}"

    @property
    def digest(self) -> str:
        """A hash that two cases share only if they move the same tensors in the same files."""
        return hashlib.sha256(msgspec.json.encode(self.work)).hexdigest()[:16]


@dataclass(frozen=True)
class Plan:
    cases: list[CasePlan]
    notices: list[str]


@dataclass(frozen=True)
class Capacity:
    """What the hosts offer, as far as it decides defaults."""

    gpus: int = 0
    ranks: int | None = None
    """The size of the job, where an outside launcher fixes it."""

    @classmethod
    def likely(cls, ranks: int | None = None) -> "Capacity":
        """Guess the capacity, before torch has been asked."""
        return cls(host.likely_gpus(), ranks)

    def device(self, wanted: str) -> str:
        if wanted != "auto":
            return wanted
        return "cuda" if self.gpus else "cpu"

    def check(self, ranks: int) -> None:
        if self.ranks and ranks > self.ranks:
            raise UsageError(f"{ranks} ranks are more than the {self.ranks} of this job")


class Planner:
    """Checks a request at once. Its cases follow when the hosts' capacity is known."""

    def __init__(self, request: Request, *, drill: bool = False, one_case: bool = False) -> None:
        """With `one_case`, what the request leaves open has one value, and is no sweep."""
        self._targets, self._request = resolve_targets(request), request
        self._may_adapt = not (drill or one_case)
        given: dict[str, Any] = {
            "strategy": (SYNC.name,) if one_case else DEFAULT_STRATEGIES,
            "workload": ("mixed",),
            "engine": (NATIVE.name,),
        }
        if any(target.sandbox for target in self._targets):
            given |= _sandbox_defaults(request)
        if request.settings.get("stream"):
            given["strategy"] = (SYNC.name,)
        elif request.settings.get("whole_job"):
            raise UsageError("--whole-job needs --stream, as no rank could hold its share")
        if "duration_s" in request.settings:
            given["keep_last"] = _DURATION_KEEP_LAST
        defaults, given = given, given | dict(request.settings)
        self._points, self._swept = sweep(given, len(self._targets))
        as_model = any(field in given for field in MODEL_FIELDS if field != "scale")
        self._workloads = {
            typed: load_workload(typed, as_model=as_model, read_as=given.get("read_as"))
            for typed in given["workload"]
        }
        if not (drill or one_case or request.settings.keys() & {"engine", "stream"}):
            self._workloads |= base_models(self._workloads)
        self._notices = list(
            ignored_options(request, self._targets, self._workloads.values(), drill)
        )
        if not drill:
            self._points = list(self._points_by_workload(defaults, one_case=one_case))
        self._engines = choose_engines([point["engine"] for point in self._points])

    def _points_by_workload(
        self, defaults: dict[str, Any], *, one_case: bool
    ) -> Iterator[dict[str, Any]]:
        """Sweep each workload with its own defaults: a replayed job's, or MLPerf's schedule."""
        for typed, workload in self._workloads.items():
            chosen = dict(self._request.settings) | {"workload": (typed,)}
            self._notices += replay_notices(workload, chosen)
            is_timed = one_case or "duration_s" in chosen  # These have a schedule of their own.
            has_schedule = mlperf.is_mlperf_preset(workload.name) and not is_timed
            own = defaults | mlperf.SCHEDULE if has_schedule else defaults
            for settings, decided in replays(workload, own, chosen, with_ceiling=not one_case):
                yield from (point | {_DECIDED: tuple(decided)} for point in sweep(settings)[0])

    def plan(self, capacity: Capacity) -> Plan:
        """Resolve the cases. One that cannot work is skipped, unless none can."""
        cases: dict[str, CasePlan] = {}
        skipped: dict[str, int] = {}
        seen = set()
        for target, point in itertools.product(self._targets, self._points):
            workload = self._workloads[point["workload"]]
            engine = self._engines[point["engine"]]
            is_offered = STRATEGIES[point["strategy"]] in engine_spec(engine.name).strategies
            if not is_offered and "strategy" not in self._request.settings:
                continue
            try:
                config, work = _resolve(point | {"engine": engine.name}, target, workload, capacity)
            except UsageError as error:
                skipped[str(error)] = skipped.get(str(error), 0) + 1
                continue
            if self._may_adapt:
                config = replace(config, adapts=adapts(config, self._request.settings))
            # A swept option that does not apply to a case would repeat it.
            if (key := (point["workload"], replace(config, seed=0))) not in seen:
                seen.add(key)
                name = _unused_name(case_id(config, self._swept), cases)
                cases[name] = CasePlan(
                    name,
                    config,
                    target,
                    work,
                    engine.code,
                    workload.reading(point["workload"], work),
                    workload,
                    self._chosen(point, workload),
                )
        if not cases:
            raise UsageError(next(iter(skipped)))
        readings = dict.fromkeys(case.reading for case in cases.values() if case.reading)
        skips = [f"skipping {counted(count, 'case')}: {why}" for why, count in skipped.items()]
        return Plan(list(cases.values()), [*readings, *self._notices, *skips])

    def variant(
        self, name: str, changes: Mapping[str, Any], workload: Workload, capacity: Capacity
    ) -> CasePlan:
        """Resolve the request's first case with other settings, and on another workload."""
        point, target = self._points[0] | dict(changes), self._targets[0]
        engine = self._engines.get(point["engine"]) or EngineChoice(point["engine"])
        config, work = _resolve(point | {"engine": engine.name}, target, workload, capacity)
        chosen = self._chosen(point, workload, changes)
        return CasePlan(name, config, target, work, engine.code, None, workload, chosen)

    def _chosen(
        self, point: Mapping[str, Any], workload: Workload, changed: Collection[str] = ()
    ) -> Options:
        """Write down what the user gave, and the strategy, which by default is a sweep."""
        fields = {*self._request.settings, *changed, *point.get(_DECIDED, ()), "strategy"}
        given = {
            field: value
            for field, value in point.items()
            if field in fields and value is not None and _applies(field, point, workload)
        }
        return setting_options(given) | schedule_options(self._request.invocation)


def sweep(settings: Mapping[str, Any], targets: int = 1) -> tuple[list[dict[str, Any]], list[str]]:
    """List every combination of the settings, and the fields that vary. Backends are left out."""
    given = {field: value for field, value in settings.items() if field != "backend"}
    sweepable = [
        field for field, option in SETTINGS.items() if option.sweep and field not in DRILL_FIELDS
    ]
    axes = {field: given[field] for field in sweepable if field in given}
    count = targets * math.prod(map(len, axes.values()))
    if count > MAX_CASES:
        raise UsageError(f"this sweep has {count:,} cases, past the limit of {MAX_CASES:,}")
    combinations = itertools.product(*axes.values())
    points = [given | dict(zip(axes, values, strict=True)) for values in combinations]
    return points, [field for field, values in axes.items() if len(values) > 1]


def staging_folder(run_id: str) -> str:
    return f"ckptbench-staging-{run_id}"


def case_id(config: Config, swept: list[str]) -> str:
    words = [config.target, config.workload, config.engine, config.strategy, f"r{config.ranks}"]
    for field in swept:
        value = getattr(config, field)
        foreign = is_option_of_another(field, config.engine)
        foreign |= field == "client" and not has_choice_of_client(config.store_kind)
        if field not in _ALWAYS_IN_ID and value is not None and not foreign:
            if field.endswith("_bytes"):
                value = exact_size(value)
            elif field.endswith("_s"):
                value = f"{value:g}s"
            words.append(f"{option_name(field)}-{value}")
    return "-".join(words)


def on_target(config: Config, target: Target, work: AnyWork) -> Config:
    """Fill in the settings that follow from the target."""
    config = replace(
        config,
        backend=target.backend,
        target=target.name or target.backend,
        endpoint_url=target.endpoint_url and redact_url(target.endpoint_url),
        sandbox=target.sandbox,
        client=checked_client(config, target).name,
    )
    if not target.kind.is_file_system:
        config = replace(config, direct=False, fsync=True)
    if config.strategy_spec.stages:
        folder = os.path.expanduser(config.staging_dir or tempfile.gettempdir())
        config = replace(config, staging_dir=os.path.abspath(folder))
    part_bytes = part_size_bytes(config, work.payload_bytes())
    return for_engine(replace(config, part_size_bytes=part_bytes), work)


def described(config: Config, work: AnyWork) -> Config:
    """Fill in the settings that the work really has, so that a result states them."""
    job = work.job
    if isinstance(job, ModelWork):
        plan = {field: getattr(job.plan, field) for field in DIVIDING_FIELDS}
        config = replace(config, optimizer=job.optimizer, **plan)
    elif isinstance(job, StackWork) and job.has_one_writer:
        config = replace(config, layout="rank0")
    elif isinstance(job, StackWork) and any(file.writer is None for file in job.files):
        config = replace(config, layout="fsdp")
    differs = job.world_size != work.ranks
    return replace(config, world_size=job.world_size if differs else None)


def _unused_name(stem: str, taken: Collection[str]) -> str:
    name, number = stem, 1
    while name in taken:
        number += 1
        name = f"{stem}-{number}"
    return name


def _resolve(
    point: Mapping[str, Any], target: Target, workload: Workload, capacity: Capacity
) -> tuple[Config, AnyWork]:
    device = capacity.device(point.get("device", "auto"))
    given = {field: value for field, value in point.items() if _applies(field, point, workload)}
    used_gpus = capacity.gpus if device == "cuda" else 0
    method = Method(engine=point["engine"], strategy=point["strategy"])
    client = point.get("client") or usual_client(method, target.kind).name
    ranks = capacity.ranks or used_gpus or 2
    defaults = {
        "ranks": ranks,
        "concurrency": default_concurrency(target.kind, client),
        "seed": secrets.randbelow(MAX_SEED),
    }
    if "ranks" not in given:
        defaults |= subset_of_a_large_job(workload, ranks)
    if point.get("stream") and point.get("device") != "cuda":
        device = "cpu"
    config = Config(**{**defaults, **given, "workload": workload.name, "device": device})
    if "ranks" not in given and not capacity.ranks:
        usual = workload.default_ranks(config)
        config = replace(config, ranks=min(usual, config.ranks) if config.whole_job else usual)
    capacity.check(config.ranks)
    try:
        work = divided_work(workload, config)
    except UsageError as error:
        raise UsageError(f"{workload.name}: {error}") from None
    return on_target(described(config, work), target, work), work


def _applies(field: str, point: Mapping[str, Any], workload: Workload) -> bool:
    if field in SHAPING_FIELDS:
        return field in workload.fields or (field == "world_size" and bool(point.get("whole_job")))
    if field == "staging_dir":
        return STRATEGIES[point["strategy"]].stages
    return field != _DECIDED and not is_option_of_another(field, point["engine"])


def _sandbox_defaults(request: Request) -> dict[str, Any]:
    """Shrink the defaults of all cases of a run with a sandbox, so that they stay comparable."""
    defaults: dict[str, Any] = {"keep_last": SANDBOX_KEEP_LAST}
    if "workload" not in request.settings:
        defaults["size_per_rank_bytes"] = (SANDBOX_SIZE_BYTES,)
    return defaults
