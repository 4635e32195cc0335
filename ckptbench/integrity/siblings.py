"""What a checkpoint's neighbours show: a file that they have and it lacks, or holds less of."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ckptbench.analysis.schema import CheckedCheckpoint, Flaw
from ckptbench.integrity.checkpoint import Inspection
from ckptbench.integrity.parts import Damage, cut_off
from ckptbench.units import KIB
from ckptbench.workloads import filenames
from ckptbench.workloads.numbering import numbers_in

_WHOLE_SHARE, _LEAST_JUDGED_BYTES = 0.98, 64 * KIB
"""A smaller file may differ in size from one checkpoint to the next."""
_STATE_FILE = re.compile(r"\.pkl$|(^|/)[^/]*(state|meta|step|progress)[^/]*\.(json|txt)$", re.I)


class Sibling(NamedTuple):
    name: str
    sizes: Mapping[str, int]


def note_lacking(inspection: Inspection, name: str, others: Sequence[Sibling]) -> bool:
    """Note each file that all the others have. Returns whether they are alike enough to tell.

    A checkpoint with data that they lack is of another kind, or of a job that has changed.
    """
    own, *theirs = _by_role([Sibling(name, inspection.sizes), *(o for o in others if o.sizes)])
    data = [role for role, (file, size) in own.items() if filenames.is_state(file, size)]
    is_new = [role for role in data if not any(role in each for each in theirs)]
    if not theirs or any(not inspection.is_decided_by_a_list(own[role][0]) for role in is_new):
        return False
    for role in sorted(set.intersection(*map(set, theirs))):
        usual_name, usual_bytes = min((each[role] for each in theirs), key=lambda file: file[1])
        if not (usual_bytes and _is_needed(usual_name, usual_bytes)):
            continue
        if role in own and not own[role][1]:
            inspection.note(own[role][0], Damage("empty", "is empty"))
        elif role not in own and ("\0" not in role or _step_of(name) is not None):
            file = role.replace("\0", str(_step_of(name)))
            if not inspection.is_decided_by_a_list(file):
                inspection.note(file, Damage("missing", f"is missing, which {others[0].name} has"))
    return True


def with_usual_sizes(row: CheckedCheckpoint, own: Sibling, others: Sequence[Sibling]) -> None:
    """Say how much a cut file lacks, and find a cut one in a format that does not show it."""
    files, *theirs = _by_role([own, *others])
    flaws = {flaw.file: flaw for flaw in row.flaws}
    for role, (file, size_bytes) in files.items():
        usual = [each[role][1] for each in theirs if role in each]
        if not usual or size_bytes >= min(usual):
            continue
        text = str(cut_off(size_bytes, min(usual)))
        is_steady = min(usual) >= max(_WHOLE_SHARE * max(usual), _LEAST_JUDGED_BYTES)
        is_short = is_steady and size_bytes < _WHOLE_SHARE * min(usual)
        if file in flaws and flaws[file].kind == "cut-off" and " of " not in flaws[file].what:
            flaws[file].what = text
        elif is_short and file in row.unchecked_files and filenames.is_state(file, min(usual)):
            if file not in flaws:
                row.flaws.append(Flaw(file=file, kind="cut-off", what=text))
            row.state = "damaged"


def _is_needed(name: str, size_bytes: int) -> bool:
    is_state = filenames.is_state(name, size_bytes) or _STATE_FILE.search(name)
    return bool(is_state or filenames.is_settings(name) or name.endswith("metadata"))


def _step_of(name: str) -> int | None:
    numbers = numbers_in(name.rpartition("/")[2])
    return next(iter((numbers.step or numbers.unexplained)[-1:]), None)


def _by_role(checkpoints: Sequence[Sibling]) -> list[dict[str, tuple[str, int]]]:
    """Key each file by a name that its like has in the others, so with its step blanked out.

    A name that several have holds no step, and may hold a rank with the same number.
    """
    counts = Counter(name for each in checkpoints for name in each.sizes)

    def role_of(name: str, checkpoint: Sibling) -> str:
        if name == checkpoint.name.rpartition("/")[2] and all(
            len(c.sizes) == 1 for c in checkpoints
        ):
            return ""
        step = _step_of(checkpoint.name)
        return name if counts[name] > 1 else re.sub(rf"(?<!\d)0*{step}(?!\d)", "\0", name)

    return [
        {role_of(name, each): (name, size_bytes) for name, size_bytes in each.sizes.items()}
        for each in checkpoints
    ]
