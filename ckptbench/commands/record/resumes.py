"""Find the loads by which an attempt resumed, among all that it loaded before its first step."""

import os
import re
from collections.abc import Sequence

from ckptbench.analysis.schema import Load, RankLoad
from ckptbench.commands.record.attempts import Act, Attempt
from ckptbench.commands.record.saves import Origin
from ckptbench.probe.call import Role
from ckptbench.probe.stacks import STACKS

_DIGITS = re.compile(r"\d+")


def resume_of(attempt: Attempt, saved_places: Sequence[str], origin: Origin) -> Load | None:
    acts = [act for act in attempt.acts if not (act.in_helper or act.call.has_failed)]
    acts = list(filter(_precedes_training, acts))
    loads = _loads_of_a_checkpoint(acts, saved_places)
    ranks = []
    for rank in attempt.ranks:
        if own := [act for act in loads if act.rank is rank]:
            applied = [act for act in acts if act.rank is rank and act.call.role is Role.APPLY]
            ranks.append(_rank_load(own + [a for a in applied if a.start > own[0].start], origin))
    if not ranks:
        return None
    return Load(
        step=0,
        started_at=origin.wall(loads[0].start),
        load_s=max(rank.done_s for rank in ranks),
        verified=False,
        read_bytes=sum(rank.read_bytes for rank in ranks),
        ranks=ranks,
    )


def _precedes_training(act: Act) -> bool:
    first_step_end = act.rank.identity.first_step_end
    return first_step_end is None or act.call.start < first_step_end


def _loads_of_a_checkpoint(acts: Sequence[Act], saved_places: Sequence[str]) -> list[Act]:
    loads = [act for act in acts if act.call.role is Role.LOAD]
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


def _folder_pattern(place: str) -> str:
    return _DIGITS.sub("", os.path.dirname(place))


def _rank_load(acts: Sequence[Act], origin: Origin) -> RankLoad:
    # A file that is mapped passes through no `read`, and neither does a download.
    read_bytes = sum(max(act.call.read_bytes, sum(act.call.files.values())) for act in acts)
    fetched_bytes = sum(act.call.fetched_bytes for act in acts)
    return RankLoad(
        rank=acts[0].rank.number,
        start_s=acts[0].start - origin.moment,
        done_s=sum(act.end - act.start for act in acts),
        payload_bytes=read_bytes,
        read_bytes=read_bytes,
        device_read_bytes=fetched_bytes,
        cached_bytes=0,
        cpu_s=sum(act.call.cpu_s for act in acts),
        requests=0,
        retries=0,
    )
