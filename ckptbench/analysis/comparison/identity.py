"""What defines a case's work, and what merely surrounds it."""

import re
from collections.abc import Mapping, Sequence

from msgspec import Struct

from ckptbench.analysis.caseruns import CaseRun
from ckptbench.analysis.schema import Case
from ckptbench.planning.config import DRILL_FIELDS, SETTINGS
from ckptbench.planning.repeat import LEFT_OUT
from ckptbench.specs.engines import is_option_of_another
from ckptbench.units import listed

Setting = str | float | bool | None
Settings = dict[str, Setting]

_REACH = re.compile(r"endpoint|region|profile|project|credentials|access_key|anon|ca_bundle")
_DEFINING = [field for field, option in SETTINGS.items() if option.effect == "defines"]
_ADAPTED = ("adapts", "load_concurrency", "load_part_size_bytes")
_IMMATERIAL = ["sandbox", *(field for field, option in SETTINGS.items() if option.effect == "none")]


class Difference(Struct, frozen=True):
    setting: str
    before: Setting
    after: Setting


def definition(run: CaseRun) -> Settings:
    """List what must agree for two cases with one id to be compared."""
    case, config = run.case, run.case.config.flat()
    if case.is_drilled_job:
        return _definition_of_a_job(run) | {name: config[name] for name in DRILL_FIELDS}
    if case.job:
        return _definition_of_a_job(run)
    own = (field for field in _DEFINING if not is_option_of_another(field, case.config.engine))
    return {field: config[field] for field in own} | {
        "command": run.result.command,
        "hosts": run.hosts,
        "payload_bytes": case.payload_bytes,
        "files": case.files,
        "drill_step_time_s": case.config.step_time_s if case.drill else None,
        "plan": case.plan_digest,
        "filesystem": case.storage.filesystem,
        "durability": case.storage.durability,
        "cache": case.storage.cache,
        "sandbox": run.sandbox,
    }


def _definition_of_a_job(run: CaseRun) -> Settings:
    """The model and its place define a job. How it saves, and how much, is what is under test."""
    case = run.case
    return {
        "command": run.result.command,
        "backend": case.config.backend,
        "device": case.config.device,
        "ranks": case.config.ranks,
        "hosts": run.hosts,
        "parameters": case.parameters,
        "filesystem": case.storage.filesystem,
        "durability": case.storage.durability,
    }


def _settings_beside_the_work(case: Case) -> Settings:
    config = case.config.flat()
    if case.is_of_a_job:
        # Logs inside a checkpoint make its size differ a little from run to run.
        size_bytes = int(float(f"{case.payload_bytes:.3g}"))
        own = {field: config[field] for field in ("engine", "strategy")}
        return own | {"payload_bytes": size_bytes, "files": case.files}
    if case.config.adapts:  # What its warm-up chose follows from the storage.
        config |= dict.fromkeys(("concurrency", "part_size_bytes"), "adaptive")
    return {k: v for k, v in config.items() if k not in (*_DEFINING, *_IMMATERIAL, *_ADAPTED)}


def surroundings(run: CaseRun) -> Settings:
    """List what may explain a change, and does not forbid a comparison."""
    case, environment = run.case, run.result.environment
    hosts = environment.hosts
    return (
        _settings_beside_the_work(case)
        | {
            "path": None if run.sandbox else run.path,
            "endpoint": None if run.sandbox else case.storage.endpoint,
            "mount_options": case.storage.mount_options,
            "storage_option": _tuning_storage_options(run),
            "between": "between" in (case.options or {}),
            "launcher": environment.launcher,
            "host": _joined([host.name for host in hosts]),
            "cpu": _joined([f"{host.cpus:g} × {host.cpu}" for host in hosts]),
            "gpu": _joined([gpu.name for host in hosts for gpu in host.gpus]),
            "system": _joined([host.system for host in hosts]),
        }
        | environment.versions
    )


def _tuning_storage_options(run: CaseRun) -> str | None:
    """Join those such as a storage class, without those that only say how to reach the store."""
    given = (run.case.options or {}).get("storage-option")
    pairs = [each.partition("=") for each in given] if isinstance(given, list) else []
    named = {key.rpartition(":")[2]: value for key, _, value in pairs if value != LEFT_OUT}
    return ", ".join(f"{k}={v}" for k, v in sorted(named.items()) if not _REACH.search(k)) or None


def frozen(settings: Mapping[str, Setting]) -> tuple[tuple[str, Setting], ...]:
    return tuple(sorted(settings.items()))


def differences(before: Settings, after: Settings) -> list[Difference]:
    names = varying([before, after])
    return [Difference(name, before.get(name), after.get(name)) for name in names]


def varying(settings: Sequence[Settings]) -> list[str]:
    """Name the settings whose values are not the same in all."""
    names = dict.fromkeys(name for each in settings for name in each)
    return [name for name in names if len({each.get(name) for each in settings}) > 1]


def _joined(names: list[str]) -> str | None:
    return listed(sorted(set(names)), 3) or None
