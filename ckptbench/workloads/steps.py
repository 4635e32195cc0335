"""Sort a folder's entries into the steps of a job, and pick the step that it would resume from."""

import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import PurePath
from typing import NamedTuple

from ckptbench.errors import UsageError
from ckptbench.workloads.completeness import folder_of, missing_files
from ckptbench.workloads.filenames import is_training_state
from ckptbench.workloads.listing import ALIKE, Entry, are_close, files_of
from ckptbench.workloads.numbering import numbers_in, series_of

Step = list[Entry]
"""The files or folders that one save wrote."""

_POINTER = re.compile(r"latest|last_checkpoint$|last(\.|$)", re.I)
_POINTER_BYTES = 4096
_UNFINISHED = re.compile(r"(^|[-_.])(te?mp|unfinished|incomplete|partial)([-_.]|$)", re.I)
_SETTING = re.compile(r"(?<![a-z])(lr|seed|fold|batch|bs|dim|wd|epochs)[-_=]?\d", re.I)


class Series(NamedTuple):
    steps: list[Step]
    """The steps, oldest first."""
    is_sure: bool = True
    """`False` where the steps could as well be the parts of one checkpoint."""


def series_among(entries: Sequence[Entry]) -> Series:
    """Find the steps by the words before their numbers, or else by their being alike."""
    numbers = {entry: numbers_in(entry.name) for entry in entries}
    clock = min((each.clock for each in numbers.values() if each.clock is not None), default=None)
    if clock is None:
        return _unnamed_series([entry for entry in entries if entry.holds_tensors])
    members = [entry for entry in entries if numbers[entry].clock == clock]
    steps = _by_step(members)
    counts = [numbers[step[0]].step for step in steps]
    could_be_ranks = (
        numbers[members[0]].only_numbers_saves
        and not any(entry.is_folder for entry in members)
        and len(steps) > 1
        and counts == [(rank,) for rank in range(len(steps))]
    )
    return Series(steps, is_sure=not could_be_ranks)


def _unnamed_series(entries: Sequence[Entry]) -> Series:
    """Find entries that differ only in their numbers, and hold like files."""
    alike: dict[str, list[Entry]] = {}
    for entry in entries:
        alike.setdefault(series_of(entry.name), []).append(entry)
    members: list[Entry] = []
    for group in alike.values():
        if len({numbers_in(entry.name).metrics for entry in group}) > 1:
            by_age = sorted(group, key=lambda entry: entry.last_change_s)
            return Series([[entry] for entry in by_age])
        newest = [step[0] for step in _grouped(group, _unexplained)[-4:]]
        likeness = list(map(Entry.is_like, newest, newest[1:]))
        if any(likeness) and (all(likeness) or not _have_no_gaps(group)):
            members += group
    is_a_sweep = any(_SETTING.search(entry.name) for entry in members)
    return Series(_grouped(members, _unexplained), not (is_a_sweep or _have_no_gaps(members)))


def _by_step(entries: Sequence[Entry]) -> list[Step]:
    """Group entries by their step.

    A number with no word is a finer step if it has gaps, as in fairseq's `checkpoint_2_4000`.
    """
    numbered = [entry for entry in entries if _unexplained(entry)]
    is_one_series = len({series_of(entry.name) for entry in numbered}) == 1
    are_files = not any(entry.is_folder for entry in entries)
    is_a_part = any(is_training_state(entry.name) for entry in entries)
    if is_one_series and are_files and not is_a_part and not _have_no_gaps(numbered):
        return _grouped(entries, lambda entry: numbers_in(entry.name).step + _unexplained(entry))
    return _grouped(entries, lambda entry: numbers_in(entry.name).step)


def _unexplained(entry: Entry) -> tuple[int, ...]:
    return numbers_in(entry.name).unexplained


def _have_no_gaps(entries: Sequence[Entry]) -> bool:
    """Tell whether the last number that varies counts one by one, as ranks and epochs both do."""
    columns = (set(column) for column in zip(*map(_unexplained, entries), strict=False))
    varying = [column for column in columns if len(column) > 1]
    return bool(varying) and max(varying[-1]) - min(varying[-1]) == len(varying[-1]) - 1


def _grouped(entries: Sequence[Entry], key: Callable[[Entry], tuple[int, ...]]) -> list[Step]:
    steps: dict[tuple[int, ...], Step] = {}
    for entry in entries:
        steps.setdefault(key(entry), []).append(entry)
    return [steps[count] for count in sorted(steps)]


def pointed_at(
    folder: Entry, entries: Sequence[Entry], steps: list[Step]
) -> tuple[str, Step] | None:
    """Find the step that a link or a small file such as `latest` names, and that file's name."""
    for pointer in folder.children.values():
        if not (_POINTER.match(pointer.name) and (named := named_by(pointer))):
            continue
        for step in steps + [[entry] for entry in entries]:
            counts = {str(count) for count in numbers_in(step[0].name).step[-1:]}
            if named in counts or any(entry.name == named for entry in step):
                return pointer.name, step
    return None


def named_by(pointer: Entry) -> str | None:
    if (sibling := pointer.linked_sibling()) or pointer.is_folder:
        return sibling
    with suppress(UsageError):
        if pointer.own_bytes <= _POINTER_BYTES:
            return PurePath(pointer.text().strip()).name
    return None


def newest_whole(folder: Entry, steps: list[Step]) -> int:
    """Find the place of the newest step that does not look cut off."""
    place = len(steps) - 1
    while place and _looks_cut_off(folder, steps[place], steps[place - 1]):
        place -= 1
    return place


def is_marked_unfinished(folder: Entry, entry: Entry) -> bool:
    """Tell whether it has a temporary name, or NeMo's marker beside it."""
    marker = f"{entry.name.removesuffix('.ckpt')}-unfinished"
    return bool(_UNFINISHED.search(entry.name)) or marker in folder.children


def is_a_version(entry: Entry) -> bool:
    """Lightning gives each start of a job a folder of its own."""
    return entry.name.startswith("version")


def _looks_cut_off(folder: Entry, step: Step, before: Step) -> bool:
    if any(is_marked_unfinished(folder, entry) for entry in step):
        return True
    if is_a_version(step[0]):  # Runs need not be alike.
        return False
    files, earlier = files_of(step), files_of(before)
    if are_close(sum(files.values()), sum(earlier.values())):
        return _lacking(step) > _lacking(before) or len(step) < len(before) * ALIKE
    return sum(files.values()) < sum(earlier.values())


def _lacking(step: Step) -> int:
    return sum(len(missing_files(folder_of(entry))) for entry in step if entry.is_folder)
