"""Find a kept checkpoint from what a user typed."""

import re
from typing import NamedTuple

from msgspec import structs

from ckptbench.checkpoints.kept import cases_with_a_list, implied_by, lost, read_kept
from ckptbench.checkpoints.manifest import MANIFEST, Manifest
from ckptbench.checkpoints.marker import RUN_PREFIX
from ckptbench.checkpoints.steps import Checkpoints, step_of
from ckptbench.errors import DataError, Notice, UsageError
from ckptbench.planning.targets import Target
from ckptbench.transfer.store import OpenStore

_MOST_LISTED, _MOST_FOLDERS = 10, 1000
_RUN_FOLDER = re.compile(rf"/{RUN_PREFIX}\d{{8}}-\d{{6}}-[0-9a-f]{{6}}(?=/|$)")


def case_folder(location: Target, step: int | None) -> tuple[Target, int | None]:
    """Find the case's folder and the step, where a step's folder or its manifest was given."""
    if location.parent()[1] == MANIFEST:
        location = location.parent()[0]
    above, name = location.parent()
    if (named := step_of(name)) is None or above.place.endswith(":/"):
        return location, step
    if step not in (None, named):
        raise UsageError(f"--from-step {step} contradicts the location, which is step {named}")
    return above, named


def is_ours(store: OpenStore) -> bool:
    """Tell a place that ckptbench wrote, even a damaged one, from a user's own checkpoint."""
    backend = store.backend
    if _RUN_FOLDER.search(backend.target.place):
        return True
    folders = backend.folders("")[:_MOST_FOLDERS]
    if any(_RUN_FOLDER.fullmatch(f"/{name}") for name in folders):
        return True
    for folder in ("", *(name for name in folders[:_MOST_LISTED] if step_of(name) is None)):
        checkpoints = Checkpoints(store, folder)
        for step in checkpoints.steps()[-_MOST_LISTED:]:
            has_our_ranks = "rank-00000" in backend.folders(checkpoints.folder(step))
            if has_our_ranks or checkpoints.is_committed(step):
                return True
    return False


class Found(NamedTuple):
    folder: str
    """The case's, within the store."""
    manifests: list[Manifest]
    """Oldest first."""
    lost_steps: list[int]
    """Those that were asked for too, and that are gone."""


def find_checkpoint(store: OpenStore, wanted: int | None, notice: Notice) -> Found:
    """Find one step, or the newest. If that one is lost, no older one stands in for it."""
    folder = _only_case(store)
    checkpoints, place = Checkpoints(store, folder), store.backend.url(folder)
    present, kept = checkpoints.steps(), read_kept(store, folder) or []
    steps = sorted({*present, *kept})
    if wanted is not None and wanted not in steps:
        held = ", ".join(map(str, steps[-_MOST_LISTED:]))
        raise UsageError(f"{place} has no step {wanted}; the newest are {held}")
    candidates = steps[::-1] if wanted is None else [wanted]
    for step in candidates:
        if checkpoints.is_committed(step):
            unlisted = sorted({*kept} - {*present}) if wanted is None else []
            gone = [each for each in unlisted if not checkpoints.is_committed(each)]
            return Found(folder, [checkpoints.manifest(step)], gone)
        if step in kept:
            raise lost(place, [step])
        notice(_passed_over(step))
    raise DataError(f"{checkpoints.url(wanted or steps[-1])}/{MANIFEST} is missing")


def find_all(store: OpenStore, first: int | None, notice: Notice) -> Found:
    """Find every checkpoint from a step on, and those that should be there too."""
    folder = _only_case(store)
    checkpoints, kept = Checkpoints(store, folder), read_kept(store, folder)
    present = [
        step for step in sorted({*checkpoints.steps(), *(kept or ())}) if step >= (first or 0)
    ]
    manifests: list[Manifest] = []
    for step in filter(checkpoints.is_committed, present):
        manifest = checkpoints.manifest(step)
        oldest = manifests[0] if manifests else manifest
        if (manifest.config.seed, manifest.work) != (oldest.config.seed, oldest.work):
            raise DataError(
                f"{checkpoints.url(step)} belongs to another run than step {oldest.step}"
            )
        manifests.append(structs.replace(manifest, work=oldest.work))  # One plan in memory.

    if kept is None:
        kept = implied_by(manifests[-1], manifests[0].step) if manifests else []
    committed = {manifest.step for manifest in manifests}
    gone = [step for step in kept if step >= (first or 0) and step not in committed]
    if not manifests:
        if gone:
            raise lost(store.backend.url(folder), gone)
        find_checkpoint(store, first, notice)  # It raises, and says what there is.
    for step in sorted({*present} - committed - {*gone}):
        notice(_passed_over(step))
    return Found(folder, manifests, gone)


def _passed_over(step: int) -> str:
    return f"step {step} is skipped: it has no {MANIFEST}, so it is no checkpoint"


def _only_case(store: OpenStore) -> str:
    """Find the case in a location: the location itself, or the only one in a run's folder."""

    def is_case(folder: str) -> bool:
        return bool(Checkpoints(store, folder).steps() or read_kept(store, folder))

    backend = store.backend
    if is_case(""):
        return ""
    cases = sorted(
        {*filter(is_case, backend.folders("")[:_MOST_FOLDERS]), *cases_with_a_list(store)}
    )
    if not cases:
        raise UsageError(
            f"there is no checkpoint in {backend.url('')}; give a case's location, which "
            "`run --keep-data` prints"
        )
    if len(cases) > 1:
        choices = "".join(f"\n  {backend.url(name)}" for name in cases[:_MOST_LISTED])
        raise UsageError(f"{backend.url('')} holds {len(cases)} cases; give one of them:{choices}")
    return cases[0]
