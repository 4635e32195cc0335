"""Say why a job lost a checkpoint, and which problem of its code that shows."""

import posixpath
from functools import partial
from typing import NamedTuple

from ckptbench.analysis.schema import CheckedCheckpoint, Flaw
from ckptbench.commands.drill.job.faults import PLACEHOLDER
from ckptbench.commands.drill.job.folder import Listing
from ckptbench.commands.drill.job.history import History
from ckptbench.commands.drill.job.restart import Restart
from ckptbench.commands.drill.job.sameness.comparison import Comparison
from ckptbench.commands.drill.job.trialsave import TrialSave
from ckptbench.commands.drill.job.verdict import Verdict, checkpoint_of
from ckptbench.probe.stacks.advice import Problem


class Scene(NamedTuple):
    when: str
    before: History
    left: Listing
    """The folder after the fault."""
    checked: list[CheckedCheckpoint]
    cut: list[str]
    """The files that a power cut has shortened."""
    forgotten: list[str]
    lacking: list[str]
    restart: Restart
    verdict: Verdict
    comparison: Comparison | None
    """That of a job which resumed."""

    @property
    def owed(self) -> list[TrialSave]:
        """A checkpoint that its stack had yet to register was not complete."""
        unfinished = [f"{each.name}/" for each in self.checked if each.state == "unfinished"]
        return [
            each for each in self.before.owed if not f"{each.name}/".startswith(tuple(unfinished))
        ]


class Cause(NamedTuple):
    why: str
    """It goes on from the outcome, after a colon."""
    problem: Problem | None


def cause_of(scene: Scene) -> Cause:
    owed, verdict = scene.owed, scene.verdict
    whole = [each for each in scene.before.completed if each.is_whole_in(scene.left)]
    whole = [each for each in whole if not _damaged_at(scene, each.name)]
    picked = _damaged_pick(scene)
    if scene.forgotten and owed:
        why = f"the name {scene.forgotten[0]} was lost, as its folder was never synced"
        return Cause(f"{why}. {_what_is_whole(scene, whole)}", Problem.UNSYNCED)
    if scene.cut and (picked or not whole or not scene.restart.loaded or owed[-1] not in whole):
        return Cause(
            f"{_unsynced(scene, picked)}. {_what_is_whole(scene, whole)}", Problem.UNSYNCED
        )
    if verdict.flaw and not picked and owed and owed[-1] in whole:
        problem = Problem.NO_OPTIMIZER if verdict.lacks_optimizer else Problem.WRONG_STATE
        return Cause(f"{verdict.flaw}.", problem)
    if owed and owed[-1] not in whole:
        return _destroyed(scene, owed[-1], picked)
    if picked:
        return Cause(f"it picks {picked}. {_what_is_whole(scene, whole)}", Problem.PICKS_TORN)
    if verdict.outcome == "cannot-start":
        return Cause(f"it fails with {scene.restart.error}. {_what_is_whole(scene, whole)}", None)
    if used := checkpoint_of(verdict.step, scene.before):
        if whole and used.name > whole[-1].name:
            why = f"it picks {used.name}, which sorts after {whole[-1].name} as text."
            return Cause(f"{why} {_what_is_whole(scene, whole)}", Problem.SORTS_AS_TEXT)
        why = f"it picks {used.name}, and the drill could not see why."
        return Cause(f"{why} {_what_is_whole(scene, whole)}", Problem.PICKS_OLDER)
    tried = "does not use what it loads" if scene.restart.loaded else "loads no checkpoint"
    return Cause(f"it {tried}. {_what_is_whole(scene, whole)}", Problem.NO_RESUME)


def incomplete_pick(scene: Scene) -> str | None:
    """Name a checkpoint that the job has loaded, although its save had not ended."""
    is_newest = (scene.verdict.step or 0) > max((each.step for each in scene.owed), default=0)
    if (picked := _damaged_pick(scene)) or not (scene.lacking and is_newest):
        return picked
    return f"a checkpoint that lacks {scene.lacking[0]}"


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
    """Tell whether the folder holds a sound checkpoint that came after an older one."""
    known = {each.name for each in scene.before.completed if each.step <= older.step}
    sound = (each for each in scene.checked if each.state in ("whole", "not-checked"))
    return any(not each.is_export and each.name not in known for each in sound)


def _unsynced(scene: Scene, picked: str | None) -> str:
    if picked:
        return f"it picks {picked}, because its data was still in the page cache"
    names = {name for each in scene.before.completed[-1:] for name in each.parts}
    name = next((name for name in scene.cut if name in names), scene.cut[0])
    return f"{name} was still in the page cache"


def _what_is_whole(scene: Scene, whole: list[TrialSave]) -> str:
    if whole:
        return f"{whole[-1].name} {'are' if ' and ' in whole[-1].name else 'is'} whole."
    deleted = [each for each in scene.before.completed if each.has_lost_a_file_in(scene.left)]
    if deleted:
        return f"{deleted[-1].name} was already deleted."
    return "No checkpoint is whole."


def _damaged_pick(scene: Scene) -> str | None:
    """Name what the job tried to load, with its damage, as in `step-10, which has no model.pt`."""
    error = scene.restart.error or ""
    for name in scene.restart.loaded:
        if damaged := _damaged_at(scene, name):
            flaw = min(damaged.flaws, key=partial(_unlikeliness, error))
            if flaw.kind == "missing":
                return f"{damaged.name or name}, which has no {flaw.file}"
            is_itself = flaw.file in ("", posixpath.basename(damaged.name))
            subject = "which" if is_itself else f"whose {flaw.file}"
            return f"{damaged.name or name}, {subject} {flaw.what}"
    for folder, _, file in (name.partition("/") for name in scene.lacking):
        if file and f"{PLACEHOLDER}/{folder}" in error:  # It failed before it loaded anything.
            return f"{folder}, whose save had not ended"
    return None


def _unlikeliness(error: str, flaw: Flaw) -> tuple[bool, bool]:
    """Blame the file that the error names. A stack often does without a file that is missing."""
    return not (flaw.file and flaw.file in error), flaw.kind == "missing"


def _damaged_at(scene: Scene, name: str) -> CheckedCheckpoint | None:
    """Find the damaged checkpoint that a path names, or lies in."""
    damaged = (each for each in scene.checked if each.state == "damaged")
    return next(
        (each for each in damaged if f"{name}/".startswith(f"{each.name}/".lstrip("/"))), None
    )
