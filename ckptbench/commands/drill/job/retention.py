"""Find checkpoints that a restarted job no longer deletes, which pile up with each restart."""

from contextlib import suppress

from ckptbench.commands.drill.job.causes import Scene
from ckptbench.commands.drill.job.watch import HungError, Watch

_MOST_SAVES = 5


def left_behind(watch: Watch, scene: Scene) -> list[str]:
    """Let the job train until it deletes a newer checkpoint, and name the older ones left."""
    sound = (each for each in scene.checked if each.state in ("whole", "not-checked"))
    kept = [each.name for each in sound if each.name and not each.is_export]
    with suppress(HungError):
        for waiting, _ in filter(None, watch.listen()):
            is_settled = waiting.message.kind == "step" and all(
                s.is_complete for s in watch.history.saves
            )
            if is_settled and (found := _judged(watch, kept)) is not None:
                return found
            waiting.answer()
    return []


def _judged(watch: Watch, kept: list[str]) -> list[str] | None:
    """A job may rightly keep an old checkpoint as its best. It then holds no more than before."""
    listing, own = watch.folder.listing(), watch.history.completed
    older = [name for name in kept if any(f"{file}/".startswith(f"{name}/") for file in listing)]
    newer = [each for each in own if not each.has_lost_a_file_in(listing)]
    if older and len(newer) < len(own):
        return older if len(older) + len(newer) > len(kept) else []
    return None if older and len(own) < _MOST_SAVES else []
