"""Find the loads by which an attempt resumed, among all that it loaded before its first step."""

import os
import re
from collections.abc import Sequence

from ckptbench.jobs.attempts import Act, Attempt
from ckptbench.probe.call import Role
from ckptbench.probe.stacks import STACKS

_DIGITS = re.compile(r"\d+")


def resume_calls(attempt: Attempt, saved_places: Sequence[str]) -> list[list[Act]]:
    """List, for each rank that resumed, its loads and the calls that then applied them."""
    acts = [act for act in attempt.acts if not (act.in_helper or act.call.has_failed)]
    acts = list(filter(_precedes_training, acts))
    loads = _loads_of_a_checkpoint(acts, saved_places)
    ranks = []
    for rank in attempt.ranks:
        if own := [act for act in loads if act.rank is rank]:
            applied = [act for act in acts if act.rank is rank and act.call.role is Role.APPLY]
            ranks.append(own + [act for act in applied if act.start > own[0].start])
    return ranks


def unseen_resume(attempt: Attempt) -> list[list[Act]]:
    """A job that restores its optimizer has resumed, even if it loaded by an unknown route."""
    applied = [a for a in attempt.acts if a.call.role is Role.APPLY and _precedes_training(a)]
    own = [act for act in applied if act.rank is attempt.lead]
    return [own] if any("Optimizer" in act.call.name for act in own) else []


def load_s(acts: Sequence[Act]) -> float:
    return sum(act.end - act.start for act in acts)


def _precedes_training(act: Act) -> bool:
    first_step_end = act.rank.identity.first_step_end
    return first_step_end is None or act.call.start < first_step_end


def _loads_of_a_checkpoint(acts: Sequence[Act], saved_places: Sequence[str]) -> list[Act]:
    loads = [act for act in acts if act.call.role is Role.LOAD]
    if fetches := [act for act in loads if STACKS[act.call.stack].only_moves_files]:
        return [act for act in loads if any(_follows(act, fetch) for fetch in fetches)]
    if by_frameworks := [act for act in loads if not STACKS[act.call.stack].is_plain]:
        return by_frameworks
    # A plain load may as well be of data or of pretrained weights.
    folders = {_folder_pattern(place) for place in saved_places}
    names = {_DIGITS.sub("", os.path.basename(place)) for place in saved_places}
    applied = [act.call.name for act in acts if act.call.role is Role.APPLY]
    restores_optimizer = any("Optimizer" in name for name in applied)
    if not applied:
        return []
    alike = [act for act in loads if _folder_pattern(act.call.place or "") in folders]
    named = [
        act for act in alike if _DIGITS.sub("", os.path.basename(act.call.place or "")) in names
    ]
    if named or not restores_optimizer:
        return named
    return alike or loads


def _follows(act: Act, earlier: Act) -> bool:
    return act.rank is earlier.rank and act.start >= earlier.start


def _folder_pattern(place: str) -> str:
    return _DIGITS.sub("", os.path.dirname(place))
