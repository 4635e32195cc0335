"""Read a saved result. Its summaries are computed anew from its saves and loads."""

from dataclasses import replace
from datetime import UTC, datetime
from typing import Any, TypeVar

import msgspec
from msgspec import structs

from ckptbench.analysis.figures.summary import summarize
from ckptbench.analysis.schema import SCHEMA_VERSION, Case, Result
from ckptbench.analysis.warnings import warnings_for
from ckptbench.errors import UsageError
from ckptbench.specs.filesystems import durability_of
from ckptbench.textfile import parse_json
from ckptbench.units import GIB

MAX_RESULT_BYTES = GIB
T = TypeVar("T", Result, Case)


class NotAResultError(UsageError):
    """Sound JSON of some other kind."""


def decode_results(text: str, name: str) -> list[Result]:
    """Read a file's text, which holds one result or a list of them."""
    document = parse_json(text, name)
    documents = document if isinstance(document, list) and document else [document]
    return [_decode(each, name) for each in documents]


def moment(text: str) -> datetime:
    """Read an ISO time. One with no zone is UTC."""
    parsed = datetime.fromisoformat(text)
    return parsed if parsed.tzinfo else parsed.replace(tzinfo=UTC)


def stamp(now: datetime) -> str:
    return f"{now.astimezone(UTC):%Y-%m-%dT%H:%M:%S.%f}Z"


def cut_short(outcome: T) -> T:
    """Copy a result or a case, as it is to read if its run is killed now."""
    reason = "the run was killed before its end"
    return structs.replace(outcome, status="interrupted", exit_code=137, error=reason)


def _decode(document: Any, name: str) -> Result:
    if not isinstance(document, dict) or "schema_version" not in document:
        raise NotAResultError(f"{name} is no ckptbench result: it has no schema_version")
    version = document["schema_version"]
    if type(version) is not int or version < 1:
        raise UsageError(f"{name} is damaged: its schema_version is {version!r}")
    if version > SCHEMA_VERSION:
        raise UsageError(
            f"{name} has schema version {version}, which is newer than this ckptbench reads "
            f"({SCHEMA_VERSION}); upgrade ckptbench"
        )
    if isinstance(cases := document.get("cases"), list):
        for case in cases:
            if isinstance(case, dict):
                case.pop("summary", None)
    try:
        result = msgspec.convert(document, Result, str_keys=True)
        moment(result.started_at)
        moment(result.history.recorded_at if result.history else result.started_at)
    except ValueError as error:
        raise UsageError(f"{name} is damaged: {error}") from None
    if len({case.id for case in result.cases}) < len(result.cases):
        raise UsageError(f"{name} is damaged: two of its cases have the same id")
    for case in result.cases:
        if not case.job and any(save.save_s is None for save in case.saves):
            raise UsageError(f"{name} is damaged: a save of {case.id} has no save_s")
        case.summary = summarize(case)
        if case.options is None:
            _correct_durability(case)
            # Release 1.1 let training wait for our sync, whatever the engine.
            waited = case.config.strategy_spec.blocks and not case.config.engine_spec.syncs
            case.config = replace(case.config, sync_in_stall=waited)
    return result


def _correct_durability(case: Case) -> None:
    """Release 1.1 said `fsync` of every file system of which it knew nothing."""
    storage = case.storage
    if storage.durability == "fsync" and storage.filesystem:
        storage.durability = durability_of(storage.filesystem, storage.mount_options or "")
        if storage.durability != "fsync":
            case.warnings = warnings_for(case)
