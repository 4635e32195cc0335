"""Say why a job lost a checkpoint, and which problem of its code that shows."""

from typing import NamedTuple

from ckptbench.commands.drill.job.folder import Listing
from ckptbench.commands.drill.job.history import History
from ckptbench.commands.drill.job.restart import Restart
from ckptbench.commands.drill.job.trialsave import TrialSave, pattern_of
from ckptbench.commands.drill.job.verdict import Verdict, checkpoint_of
from ckptbench.probe.stacks.advice import Problem

_WHOLE_SHARE = 0.98
_LEAST_JUDGED_BYTES = 2**16
"""A smaller file may differ in size from one checkpoint to the next."""


class Scene(NamedTuple):
    when: str
    before: History
    left: Listing
    """The folder after the fault."""
    cut: list[str]
    """The files that a power cut has shortened."""
    restart: Restart
    verdict: Verdict


class Cause(NamedTuple):
    why: str
    """It goes on from the outcome, after a colon."""
    problem: Problem | None


def cause_of(scene: Scene) -> Cause:
    owed, verdict = scene.before.owed, scene.verdict
    whole = [each for each in scene.before.completed if each.is_whole_in(scene.left)]
    picked = _damaged_pick(scene)
    if scene.cut and (picked or not whole or not scene.restart.loaded or owed[-1] not in whole):
        return Cause(
            f"{_unsynced(scene, picked)}. {_what_is_whole(scene, whole)}", Problem.UNSYNCED
        )
    if verdict.flaw and not picked and owed and owed[-1] in whole:
        return Cause(
            f"{verdict.flaw}.",
            Problem.NO_OPTIMIZER if verdict.lacks_optimizer else Problem.WRONG_STATE,
        )
    if owed and owed[-1] not in whole:
        return _destroyed(scene, owed[-1], picked)
    if picked:
        return Cause(f"it picks {picked}. {_what_is_whole(scene, whole)}", Problem.PICKS_TORN)
    if verdict.outcome == "cannot-start":
        return Cause(f"it fails with {scene.restart.error}. {_what_is_whole(scene, whole)}", None)
    if used := checkpoint_of(verdict.step, scene.before):
        return Cause(f"it picks {used.name}. {_what_is_whole(scene, whole)}", Problem.PICKS_OLDER)
    tried = "does not use what it loads" if scene.restart.loaded else "loads no checkpoint"
    return Cause(f"it {tried}. {_what_is_whole(scene, whole)}", Problem.NO_RESUME)


def _destroyed(scene: Scene, newest: TrialSave, picked: str | None) -> Cause:
    if newest.has_lost_a_file_in(scene.left):
        if not picked and _has_a_next(scene, newest):
            why = "it does not find its newest checkpoint, and the one before is deleted."
            return Cause(why, Problem.LOSES_TRACK if scene.when == "delete" else Problem.NO_RESUME)
        why = f"it deleted {newest.name} before the next checkpoint was whole"
        return Cause(f"{why}, and picks {picked}." if picked else f"{why}.", Problem.DELETES_EARLY)
    names = [name for name, file in newest.parts.items() if scene.left.get(name) != file]
    return Cause(
        f"it was overwriting {names[0]} of its newest checkpoint in place.", Problem.OVERWRITES
    )


def _has_a_next(scene: Scene, older: TrialSave) -> bool:
    """Tell whether the folder holds files like an older checkpoint's, under other numbers."""
    sizes = {pattern_of(name): file.size_bytes for name, file in scene.left.items()}
    return all(
        not _flaw_of_file(sizes.get(pattern_of(name), 0), file.size_bytes)
        for name, file in older.parts.items()
    )


def _unsynced(scene: Scene, picked: str | None) -> str:
    if picked:
        return f"it picks {picked}, as that had not reached the device"
    names = {name for each in scene.before.completed[-1:] for name in each.parts}
    name = next((name for name in scene.cut if name in names), scene.cut[0])
    return f"{name} had not reached the device"


def _what_is_whole(scene: Scene, whole: list[TrialSave]) -> str:
    if whole:
        return f"{whole[-1].name} is whole."
    deleted = [each for each in scene.before.completed if each.has_lost_a_file_in(scene.left)]
    if deleted:
        return f"{deleted[-1].name} was already deleted."
    return "No checkpoint is whole."


def _damaged_pick(scene: Scene) -> str | None:
    """Name what the job tried to load, with its damage, as in `step-10, which has no model.pt`."""
    if not scene.before.completed:
        return None
    usual = scene.before.completed[0]
    for name in scene.restart.loaded:
        if usual.own_folder:
            folder = "/".join(name.split("/")[: usual.own_folder.count("/") + 1])
            if flaw := _flaw_of_folder(folder, usual, scene.left):
                return f"{folder}, {flaw}"
        elif name in scene.left:
            alike = [f for n, f in usual.parts.items() if pattern_of(n) == pattern_of(name)]
            usual_bytes = min(file.size_bytes for file in alike or usual.parts.values())
            if flaw := _flaw_of_file(scene.left[name].size_bytes, usual_bytes):
                return f"{name}, which {flaw}"
    return None


def _flaw_of_folder(folder: str, usual: TrialSave, left: Listing) -> str | None:
    by_size = sorted(usual.parts.items(), key=lambda part: -part[1].size_bytes)
    for usual_name, file in by_size:
        name = usual_name.removeprefix(f"{usual.own_folder}/")
        # A file's name may hold its step.
        alike = (n for n in left if n.startswith(f"{folder}/") and _is_like(n, folder, name))
        found = f"{folder}/{name}" if f"{folder}/{name}" in left else next(alike, None)
        if not found:
            return f"which has no {name}"
        if flaw := _flaw_of_file(left[found].size_bytes, file.size_bytes):
            return f"whose {name} {flaw}"
    return None


def _is_like(path: str, folder: str, name: str) -> bool:
    return pattern_of(path.removeprefix(f"{folder}/")) == pattern_of(name)


def _flaw_of_file(size_bytes: int, usual_bytes: int) -> str | None:
    if usual_bytes and not size_bytes:
        return "is empty"
    is_cut = usual_bytes >= _LEAST_JUDGED_BYTES and size_bytes < _WHOLE_SHARE * usual_bytes
    return "is cut off" if is_cut else None
