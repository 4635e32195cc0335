"""Expand a request into cases: one for each point of the sweep, with every default resolved."""

import hashlib
import itertools
import math
import re
import secrets
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import msgspec
from msgspec import structs

from ckptbench.errors import UsageError
from ckptbench.planning.config import MAX_SEED, Config
from ckptbench.planning.option import option_name, options_of
from ckptbench.planning.request import Request
from ckptbench.planning.targets import Target, resolve_targets
from ckptbench.planning.tuning import part_size_bytes
from ckptbench.planning.workloads import AnyWork, Workload, load_workload
from ckptbench.redaction import redact_url
from ckptbench.units import MIB, exact_size

MAX_CASES = 1000
SANDBOX_SIZE_BYTES = 16 * MIB
SANDBOX_KEEP_LAST = 2

_ALWAYS_IN_ID = ("workload", "engine", "strategy", "ranks")


@dataclass(frozen=True)
class CasePlan:
    id: str
    config: Config
    target: Target
    work: AnyWork

    @property
    def folder(self) -> str:
        """The id as a folder's name that every store and shell takes as it is."""
        safe = re.sub(r"[^A-Za-z0-9._-]+", "_", self.id).lstrip(".")
        if safe == self.id and len(safe) <= 200:
            return safe
        return f"{safe[:200]}-{hashlib.sha256(self.id.encode()).hexdigest()[:6]}"

    @property
    def digest(self) -> str:
        """Equal for two cases only if they move the same tensors in the same files."""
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

    def device(self, wanted: str) -> str:
        return wanted if wanted != "auto" else "cuda" if self.gpus else "cpu"


def plan_cases(request: Request, capacity: Capacity) -> Plan:
    targets = resolve_targets(request)
    given: dict[str, Any] = {"strategy": ("sync", "async"), "workload": ("mixed",)}
    if any(target.sandbox for target in targets):
        given |= _sandbox_defaults(request)
    given |= request.settings
    points, swept = sweep(given, len(targets))
    workloads = {typed: load_workload(typed) for typed in given["workload"]}
    cases: dict[str, CasePlan] = {}
    for target, point in itertools.product(targets, points):
        config, work = _resolve(point, target, workloads[point["workload"]], capacity)
        stem = name = case_id(config, swept)
        for number in itertools.count(2):
            if name not in cases:
                break
            name = f"{stem}-{number}"
        cases[name] = CasePlan(name, config, target, work)
    return Plan(list(cases.values()), _notices(request, targets))


def sweep(settings: Mapping[str, Any], targets: int = 1) -> tuple[list[dict[str, Any]], list[str]]:
    """Every combination of the settings, and the fields that vary. Targets decide the backend."""
    given = {field: value for field, value in settings.items() if field != "backend"}
    table = options_of(Config)
    axes = {field: given[field] for field in table if table[field].sweep and field in given}
    count = targets * math.prod(map(len, axes.values()))
    if count > MAX_CASES:
        raise UsageError(f"this sweep has {count:,} cases, past the limit of {MAX_CASES:,}")
    points = [given | dict(zip(axes, p, strict=True)) for p in itertools.product(*axes.values())]
    return points, [field for field, values in axes.items() if len(values) > 1]


def case_id(config: Config, swept: list[str]) -> str:
    words = [config.target, config.workload, config.engine, config.strategy, f"r{config.ranks}"]
    for field in swept:
        if field not in _ALWAYS_IN_ID:
            value = getattr(config, field)
            if field.endswith("_bytes"):
                value = exact_size(value)
            elif field.endswith("_s"):
                value = f"{value:g}s"
            words.append(f"{option_name(field)}-{value}")
    return "-".join(words)


def on_target(config: Config, target: Target, work: AnyWork) -> Config:
    """Fill in the settings that follow from the target."""
    config = structs.replace(
        config,
        backend=target.backend,
        target=target.name or target.backend,
        endpoint_url=target.endpoint_url and redact_url(target.endpoint_url),
        sandbox=target.sandbox,
    )
    if target.backend != "local":
        config = structs.replace(config, direct=False, fsync=True)
    part_bytes = part_size_bytes(config, work.payload_bytes() // work.ranks)
    return structs.replace(config, part_size_bytes=part_bytes)


def _resolve(
    point: Mapping[str, Any], target: Target, workload: Workload, capacity: Capacity
) -> tuple[Config, AnyWork]:
    device = capacity.device(point.get("device", "auto"))
    defaults = {
        "ranks": capacity.ranks or (capacity.gpus if device == "cuda" else 0) or 2,
        "seed": secrets.randbelow(MAX_SEED),
    }
    config = Config(**{**defaults, **point, "workload": workload.name, "device": device})
    work = workload.resolve(config)
    return on_target(config, target, work), work


def _sandbox_defaults(request: Request) -> dict[str, Any]:
    """They hold for every case of the run, so that its targets stay comparable."""
    defaults: dict[str, Any] = {"keep_last": SANDBOX_KEEP_LAST}
    if "workload" not in request.settings:
        defaults["size_per_rank_bytes"] = (SANDBOX_SIZE_BYTES,)
    return defaults


def _notices(request: Request, targets: list[Target]) -> list[str]:
    backends = {target.backend for target in targets}
    notices = []
    if "local" not in backends:
        ignored = [name for name in ("direct", "fsync") if request.settings.get(name) is False]
        notices += [f"--no-{name} applies only to folders, and is ignored" for name in ignored]
    if backends == {"local"} and "endpoint_url" in request.settings:
        raise UsageError("--endpoint-url needs a bucket: add --target s3://BUCKET or gs://BUCKET")
    if backends == {"local"} and request.invocation.storage_option:
        notices.append("--storage-option does not apply to folders, and is ignored")
    if request.settings.get("keep_data") and any(target.sandbox for target in targets):
        notices.append("--keep-data keeps nothing in a sandbox, which ends with the run")
    return notices
