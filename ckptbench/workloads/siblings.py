"""What the entries of one folder are to each other: copies, parts of one save, or rivals."""

import itertools
import re
from collections.abc import Sequence

from ckptbench.workloads import filenames
from ckptbench.workloads.listing import ALIKE, Entry, are_close
from ckptbench.workloads.numbering import numbers_in, series_of

_ROLE = (
    "model|models|weights|optim|optimizer|ema|actor|critic|policy|value|reward|ref|encoder|decoder|"
    "generator|discriminator|teacher|student|unet|vae|transformer|rank|shard|node|host|worker"
)
_ONLY_A_ROLE = re.compile(rf"(({_ROLE}|pytorch|fsdp|text|state|states|training|[tmpde]p)[\W\d_]*)+")
_SOME_ROLE = re.compile(_ROLE)
_OF_A_WRITER = re.compile(r"((rank|shard|node|host|worker|[tmpde]p)[\W\d_]*)+")
_FOR_RESUMING = re.compile(r"optim|state")
_WHOLE_FILES = (".ckpt", ".pt", ".pth")
# Copies of a save, in the order in which they give way. The first two may hold only its weights.
_EXTRACTS = (
    re.compile(r"(?<![a-z])(best|old|bak|backup|prev|unsharded|merged)(?![a-z])|\.nemo$", re.I),
    re.compile(r"(?<![a-z])final(?![a-z])", re.I),
)
_TWINS = (re.compile(r"-v\d+(\.|$)"), re.compile(r"(?<![a-z])(last|latest)(?![a-z])", re.I))


def is_named_as_a_copy(entry: Entry) -> bool:
    return any(mark.search(entry.name) for mark in (*_EXTRACTS, *_TWINS))


def is_named_as_an_extract(entry: Entry) -> bool:
    """Tell whether its name is that of a best or final model, or of a backup."""
    return any(mark.search(entry.name) for mark in _EXTRACTS)


def is_named_for_a_role(entry: Entry) -> bool:
    """Tell whether its name is only that of a part of a job, such as `critic` or `ema.pt`."""
    stem = entry.name.lower() if entry.is_folder else entry.name.lower().rpartition(".")[0]
    return bool(_ONLY_A_ROLE.fullmatch(stem))


def without_copies(entries: Sequence[Entry]) -> list[Entry]:
    """Drop those such as `best.pt`, where another remains that holds at least as much."""
    kept = list(entries)
    for mark in (*_EXTRACTS, *_TWINS):
        marked = [each for each in kept if mark.search(each.name)]
        others = [each for each in kept if each not in marked]
        for entry in marked:
            if any(_can_replace(each, entry, is_twin=mark in _TWINS) for each in others):
                kept.remove(entry)
    return kept


def _can_replace(other: Entry, copy: Entry, *, is_twin: bool) -> bool:
    if filenames.is_training_state(other.name) != filenames.is_training_state(copy.name):
        return False
    if is_twin:
        return are_close(other.size_bytes, copy.size_bytes)
    return other.size_bytes >= ALIKE * copy.size_bytes


def is_only_for_resuming(entry: Entry) -> bool:
    """Tell whether it holds an optimizer's state or the like, and no weights."""
    if _ONLY_A_ROLE.fullmatch(entry.name.lower()) and _FOR_RESUMING.search(entry.name.lower()):
        return True
    state = [file.name for file in entry.walk() if file.holds_state]
    return all(map(filenames.is_training_state, state)) and not any(
        "mp_rank" in name for name in state
    )


def are_one_job(folders: Sequence[Entry]) -> bool:
    """Tell whether folders that each hold steps share out the parts of the same saves."""
    if all(_OF_A_WRITER.fullmatch(each.name.lower()) for each in folders):
        return True
    return sum(not is_only_for_resuming(each) for each in folders) == 1


def rivals_among(entries: Sequence[Entry], *, is_one_model: bool) -> list[Entry]:
    """List the entries that may each be a checkpoint, unless there is at most one.

    The folders of a published model differ, so only like ones are rivals there.
    """
    tensors = [each for each in entries if each.holds_tensors]
    folders = [
        each for each in tensors if each.is_folder and not _ONLY_A_ROLE.fullmatch(each.name.lower())
    ]
    if len(folders) > 1 and not is_one_model:
        return folders
    files = [
        each
        for each in tensors
        if each.name.endswith(_WHOLE_FILES) and not _SOME_ROLE.search(each.name.lower())
    ]
    by_size = sorted({*folders, *files}, key=lambda each: (each.size_bytes, each.name))
    pairs = (
        (one, other)
        for one, other in itertools.pairwise(by_size)
        if one.is_like(other) and not _are_parts(one, other)
    )
    return list(dict.fromkeys(each for pair in pairs for each in pair))


def _are_parts(one: Entry, other: Entry) -> bool:
    """Tell whether two names differ only in a number such as a rank's."""
    same_numbers = numbers_in(one.name) == numbers_in(other.name)
    return same_numbers and series_of(one.name) == series_of(other.name)
