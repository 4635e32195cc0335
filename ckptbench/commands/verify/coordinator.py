"""Verify one place, and make a result of it."""

import os
import time
from collections.abc import Callable
from contextlib import ExitStack
from datetime import UTC, datetime
from functools import partial

from ckptbench.analysis.schema import Case, Environment, Result, Verification
from ckptbench.commands.verify import page
from ckptbench.commands.verify.options import Wanted
from ckptbench.commands.verify.place import Place, open_place, settings_for
from ckptbench.commands.verify.search import Search
from ckptbench.commands.verify.spreading import SpreadScan
from ckptbench.errors import GATE_EXIT_CODE, DataError, UsageError
from ckptbench.integrity.checker import Checker
from ckptbench.launch.fleet import Fleet
from ckptbench.launch.launcher import Launcher
from ckptbench.planning.config import Config
from ckptbench.planning.request import Request
from ckptbench.planning.targets import Target, locate
from ckptbench.runner.failures import new_result, noting_failures
from ckptbench.runner.observer import Observer, Progress
from ckptbench.specs.ways import USERS_FILES
from ckptbench.transfer.coordinator_store import be_patient, refusing, unless_stalled
from ckptbench.units import counted, format_size
from ckptbench.version import __version__


def verify(typed: str, request: Request, observer: Observer, launcher: Launcher) -> Result:
    location, wanted = locate(typed, request), request.holder(Wanted)
    settings = settings_for(location, request.settings.get("concurrency"), is_quick=wanted.quick)
    result = new_result("verify", request)
    result.environment = Environment(versions={"ckptbench": __version__})
    config = Config(
        backend=location.backend,
        target=location.backend,
        workload=USERS_FILES,
        engine="unknown",
        ranks=launcher.size or 1,
    )
    case = Case(
        id="verify",
        config=config,
        options={},
        started_at=datetime.now(UTC),
        location=location.shown,
        payload_bytes=0,
    )
    with noting_failures(result), ExitStack() as stack, refusing(location):
        place = stack.enter_context(open_place(location, settings))
        if not place.runs:
            _check_absence(location, wanted)
        be_patient(place.store)
        fleet = stack.enter_context(launcher.fleet(None)) if config.ranks > 1 else None
        if fleet:
            result.environment = fleet.environment()
        verification = _search(place, wanted, fleet, observer)
        verification.is_quick, verification.max_age_s = wanted.quick, wanted.max_age_s
        case.verification = verification
        case.payload_bytes = sum(each.size_bytes for each in verification.checkpoints)
        case.files = sum(each.files for each in verification.checkpoints)
        case.exit_code, case.error = _ending(verification, wanted, location)
        case.status = "failed" if case.exit_code else "ok"
        result.cases.append(case)
    return result


def _check_absence(location: Target, wanted: Wanted) -> None:
    """A job makes its folder at its first start. With no folder above either, a mount is gone."""
    if not location.kind.is_file_system:
        return
    above = location.parent()[0]
    if not wanted.latest:
        raise UsageError(f"there is no checkpoint in {location.shown}: it does not exist")
    if not os.path.isdir(above.place):
        raise UsageError(f"{above.shown} does not exist; for a first start, make that folder")


def _search(place: Place, wanted: Wanted, fleet: Fleet | None, observer: Observer) -> Verification:
    store = place.store
    spread = SpreadScan(fleet, store, is_quick=wanted.quick) if fleet else None
    checker = Checker(store, is_quick=wanted.quick, scan_files=spread)

    def read_bytes() -> int:
        return store.meter.moved().size_bytes + (spread.read_bytes if spread else 0)

    search = unless_stalled(store, partial(Search, place, checker, observer.notice))
    candidates = [each for each in search.candidates if not each.is_temporary]
    due = [each for each in candidates if not each.is_export][-1:] if wanted.latest else candidates
    due_bytes = sum(each.size_bytes for each in due)
    if due and not store.file_system:
        observer.notice(_traffic(wanted, due_bytes, sum(len(each.files) for each in due)))
    check = partial(search.check, only_newest=wanted.latest)
    with observer.working():
        tell = _progress_teller(observer, read_bytes, 0 if wanted.quick else due_bytes)
        unless_stalled(store, check, on_wait=tell)
    verification = unless_stalled(store, search.verification)
    verification.read_bytes = read_bytes()
    return verification


def _traffic(wanted: Wanted, size_bytes: int, files: int) -> str:
    if wanted.quick:
        return f"this makes about two small reads of each of {counted(files, 'object')}"
    more = ", and more if the newest checkpoint is damaged" if wanted.latest else ""
    return f"this downloads {format_size(size_bytes)}{more}; --quick reads only the headers"


def _progress_teller(
    observer: Observer, read_bytes: Callable[[], int], due_bytes: int
) -> Callable[[], None]:
    began_s = time.monotonic()

    def tell() -> None:
        done_bytes = read_bytes()
        rate = done_bytes / (time.monotonic() - began_s)
        is_on_course = done_bytes < due_bytes
        observer.progressed(
            Progress("reading", done_bytes, due_bytes, rate)
            if is_on_course
            else Progress("checking")
        )

    return tell


def _ending(verification: Verification, wanted: Wanted, location: Target) -> tuple[int, str | None]:
    damage = page.damage(verification)
    is_answered = wanted.latest and verification.newest
    if damage and not is_answered:
        start = f"no checkpoint in {location.shown} is whole: " if wanted.latest else ""
        return DataError.exit_code, start + damage[0].removesuffix(".")
    if not (verification.in_state("whole") or verification.in_state("in-progress")):
        if unknown := verification.in_state("not-checked"):
            return UsageError.exit_code, f"{unknown[-1].name} has a format that cannot be checked"
        if not wanted.latest:
            return UsageError.exit_code, f"there is no checkpoint in {location.shown}"
    if too_old := page.too_old(verification):
        return GATE_EXIT_CODE, too_old.removesuffix(".")
    return 0, None
