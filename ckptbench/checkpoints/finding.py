"""Find a kept checkpoint from what a user typed."""

from msgspec import structs

from ckptbench.checkpoints.manifest import MANIFEST, Manifest
from ckptbench.checkpoints.steps import Checkpoints, step_of
from ckptbench.errors import DataError, Notice, UsageError
from ckptbench.planning.targets import Target
from ckptbench.transfer.store import Store

_MOST_LISTED = 10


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


def find_checkpoint(store: Store, wanted: int | None, notice: Notice) -> tuple[str, Manifest]:
    folder = _only_case(store)
    checkpoints = Checkpoints(store, folder)
    steps = checkpoints.steps()
    if wanted is not None and wanted not in steps:
        held = ", ".join(map(str, steps[-_MOST_LISTED:]))
        raise UsageError(f"{store.backend.url(folder)} has no step {wanted}; the newest are {held}")
    for step in reversed(steps) if wanted is None else [wanted]:
        if checkpoints.is_committed(step):
            return folder, checkpoints.manifest(step)
        notice(_torn(step))
    raise DataError(f"{checkpoints.url(wanted or steps[-1])}/{MANIFEST} is missing")


def find_all(store: Store, first: int | None, notice: Notice) -> tuple[str, list[Manifest]]:
    """Find every committed checkpoint from a step on, oldest first."""
    folder, anchor = find_checkpoint(store, first, lambda _: None)
    checkpoints, manifests = Checkpoints(store, folder), []
    for step in (step for step in checkpoints.steps() if step >= (first or 0)):
        if not checkpoints.is_committed(step):
            notice(_torn(step))
            continue
        manifest = checkpoints.manifest(step)
        if (manifest.config.seed, manifest.work) != (anchor.config.seed, anchor.work):
            raise DataError(
                f"{checkpoints.url(step)} belongs to another run than step {anchor.step}"
            )
        manifests.append(structs.replace(manifest, work=anchor.work))
    return folder, manifests


def _torn(step: int) -> str:
    return f"step {step} is passed over: it has no {MANIFEST}, so it never committed"


def _only_case(store: Store) -> str:
    """Find the case in a location: the location itself, or the only one in a run's folder."""
    backend = store.backend
    if Checkpoints(store).steps():
        return ""
    cases = [name for name in backend.folders("")[:1000] if Checkpoints(store, name).steps()]
    if not cases:
        raise UsageError(
            f"there is no checkpoint in {backend.url('')}; give a case's location, which "
            "`run --keep-data` prints"
        )
    if len(cases) > 1:
        choices = "".join(f"\n  {backend.url(name)}" for name in cases[:_MOST_LISTED])
        raise UsageError(f"{backend.url('')} holds {len(cases)} cases; give one of them:{choices}")
    return cases[0]
