"""List every checkpoint in a user's folder, the torn ones too, by the runs that wrote them."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from ckptbench.workloads import filenames
from ckptbench.workloads.completeness import folder_of, stacks_of
from ckptbench.workloads.listing import Entry, FileStatus
from ckptbench.workloads.locate import PIPELINE_INDEX, is_hub_cache
from ckptbench.workloads.numbering import numbers_in, series_of
from ckptbench.workloads.siblings import (
    is_named_as_a_copy,
    is_named_as_an_extract,
    is_named_for_a_role,
)
from ckptbench.workloads.steps import is_a_version, is_marked_unfinished, series_among
from ckptbench.workloads.writers import writers_of

_NUMBER = re.compile(r"(\d{1,18})")
_REACH = 8
_EXPORT_SHARE = 0.6
"""An unnumbered save with less than this share of a step's bytes holds only its weights."""


@dataclass(eq=False)
class Candidate:
    """What one save wrote."""

    path: Path
    """The file or folder from which a job would resume."""
    root: Path
    """The folder that holds its files."""
    entries: list[Entry]
    step: int | None = None
    is_numbered: bool = False
    is_export: bool = False
    """It is the best or the final model, or a backup, and no job resumes from it."""
    is_temporary: bool = False
    """Its name or a marker says that its save has not ended."""

    @cached_property
    def files(self) -> dict[str, FileStatus]:
        found = (file for entry in self.entries for file in entry.walk())
        return {str(file.path.relative_to(self.root)): file.status for file in found}

    @property
    def is_a_folder(self) -> bool:
        return self.path == self.root

    @property
    def size_bytes(self) -> int:
        return sum(file.size_bytes for file in self.files.values())

    @property
    def last_change_s(self) -> float:
        return max((file.modified_s or 0 for file in self.files.values()), default=0)


@dataclass(eq=False)
class Run:
    path: Path
    checkpoints: list[Candidate]
    """Oldest first."""
    folders: list[Entry] = field(default_factory=list)
    """Those that hold its checkpoints, and any pointers to them."""

    def neighbours_of(self, checkpoint: Candidate) -> list[Candidate]:
        """Find the step on each side that is named like it, or at either end the nearest two."""
        place, kind = self.checkpoints.index(checkpoint), series_of(checkpoint.path.name)
        nearby = range(max(place - _REACH, 0), min(place + _REACH + 1, len(self.checkpoints)))
        by_distance = (
            self.checkpoints[at] for at in sorted(nearby, key=lambda at: abs(at - place))
        )
        alike = [
            each
            for each in by_distance
            if each.is_numbered and series_of(each.path.name) == kind and each is not checkpoint
        ]
        return [each for each in alike if not each.is_temporary][:2]


def runs_in(place: Entry) -> list[Run]:
    """The first is always that of the folder itself, even if it has no checkpoint."""
    if not place.is_folder:
        return [Run(place.path, [_of_entries([place])])]
    if is_hub_cache(place):
        return runs_in(place.children["snapshots"])
    entries = [each for each in place.children.values() if not each.linked_sibling()]
    steps = [] if _is_one_checkpoint(place, entries) else _steps_among(entries)
    if not steps and _holds_parts(place, entries):
        return [Run(place.path, [_of_entries([place])])]
    own, others = Run(place.path, [], [place]), []
    for step in steps:
        if not all(map(_holds_steps, step)):
            own.checkpoints.append(_of_entries(step, is_numbered=True))
            continue
        for folder in step:
            if not is_a_version(folder):
                others += runs_in(folder)
                continue
            for run in runs_in(folder):
                own.checkpoints += run.checkpoints
                own.folders += run.folders
    in_a_step = {entry for step in steps for entry in step}
    rest = [each for each in entries if each not in in_a_step]
    unnumbered = list(_of_loose_files(place, [each for each in rest if not each.is_folder]))
    for run in (run for each in rest if each.is_folder for run in runs_in(each)):
        if [each.path for each in run.checkpoints] == [run.path] and run.path.parent == place.path:
            unnumbered += run.checkpoints
        else:
            others.append(run)
    _insert_by_time(own, unnumbered)
    for each in own.checkpoints:
        if each.path.parent == place.path:
            each.is_temporary = is_marked_unfinished(place, place.children[each.path.name])
    return [own, *others]


def _has_a_stack(entry: Entry) -> bool:
    return entry.is_folder and bool(stacks_of(folder_of(entry)))


def _holds_a_save(entry: Entry) -> bool:
    return entry.holds_tensors or entry.holds_state or _has_a_stack(entry)


def _is_one_checkpoint(folder: Entry, entries: Sequence[Entry]) -> bool:
    """Tell whether a stack wrote a folder, with no step in it but the one that DeepSpeed adds."""
    if PIPELINE_INDEX not in folder.children and not _has_a_stack(folder):
        return False
    steps = _steps_among([each for each in entries if each.is_folder])
    numbered = [step[0] for step in steps if numbers_in(step[0].name).clock is not None]
    return len(numbered) < 2 and all(filenames.is_inner_folder(each.files) for each in numbered)


def _steps_among(entries: Sequence[Entry]) -> list[list[Entry]]:
    """Find the steps by those that hold data, and add the empty ones with such names."""
    holders = [
        each
        for each in entries
        if _holds_a_save(each) and (each.is_folder or not filenames.is_beside_the_data(each.name))
    ]
    steps, is_sure = series_among(holders)
    if not is_sure and _are_parts([entry for step in steps for entry in step]):
        return []
    members = [entry for step in steps for entry in step]
    kinds = {series_of(entry.name) for entry in members}
    if more := [e for e in entries if e not in members and series_of(e.name) in kinds]:
        steps = _grouped([*members, *more])
    return [save for step in steps for save in _saves_of(step)]


def _grouped(entries: Iterable[Entry]) -> list[list[Entry]]:
    steps: dict[tuple[int, ...], list[Entry]] = {}
    for entry in entries:
        numbers = numbers_in(entry.name)
        steps.setdefault((*numbers.step, *numbers.unexplained), []).append(entry)
    return [steps[numbers] for numbers in sorted(steps)]


def _saves_of(step: Sequence[Entry]) -> Iterator[list[Entry]]:
    """Entries with one step's number may be its parts, its copies, or folders with dates."""
    saves: dict[object, list[Entry]] = {}
    for entry in sorted(step, key=lambda entry: (not is_named_as_a_copy(entry), _in_order(entry))):
        numbers = numbers_in(entry.name)
        is_alone = is_named_as_a_copy(entry) or entry.name.endswith(".ckpt") or _has_a_stack(entry)
        key = (numbers.unexplained, numbers.metrics) if entry.is_folder else None
        saves.setdefault(entry.name if is_alone else key, []).append(entry)
    return iter(saves.values())


def _in_order(entry: Entry) -> list[str]:
    return [part.zfill(20) if part.isdecimal() else part for part in _NUMBER.split(entry.name)]


def _holds_steps(entry: Entry) -> bool:
    """Tell a run's folder with a number in its name from a step's."""
    if not entry.is_folder or _has_a_stack(entry):
        return False
    steps, is_sure = series_among([each for each in entry.children.values() if each.holds_state])
    has_own_clock = any(numbers_in(step[0].name).clock in (0, 1) for step in steps)
    holds_folders = any(step[0].is_folder for step in steps)
    if is_a_version(entry) or (is_sure and len(steps) > 1 and (has_own_clock or holds_folders)):
        return True
    return numbers_in(entry.name).clock is None and _has_steps_below(entry)


def _has_steps_below(entry: Entry) -> bool:
    return any(each.is_numbered for run in runs_in(entry) for each in run.checkpoints)


def _are_parts(entries: Sequence[Entry]) -> bool:
    """Tell whether several entries hold the roles, or the ranks, of a single save."""
    names = [each.name for each in entries]
    if len(entries) < 2 or any(map(is_named_as_a_copy, entries)):
        return False
    has_ranks = len(set(writers_of(names))) > 1
    has_training_state = any(map(filenames.is_training_state, names))
    return has_ranks or has_training_state or all(map(is_named_for_a_role, entries))


def _holds_parts(folder: Entry, entries: Sequence[Entry]) -> bool:
    """Tell whether a folder with no steps is one checkpoint, and not a home of several."""
    if _is_one_checkpoint(folder, entries):
        return True
    saves = [each for each in entries if each.holds_tensors or _has_a_stack(each)]
    if any(each.is_folder and _has_steps_below(each) for each in saves):
        return False
    is_a_step = numbers_in(folder.name).clock == 0 or folder.name.startswith("checkpoint")
    if is_a_step and _NUMBER.search(folder.name):
        return any(map(_holds_a_save, entries))
    return _are_parts(saves)


def _of_loose_files(folder: Entry, files: Sequence[Entry]) -> Iterator[Candidate]:
    tensors = [each for each in files if each.holds_tensors]
    tensors = [each for each in tensors if not filenames.is_beside_the_data(each.name)]
    names = {each.name for each in files}
    parts = [each for each in tensors if not is_named_as_a_copy(each)]
    if parts and (stacks_of(folder_of(folder)._replace(files=names)) or _are_parts(parts)):
        own = [each for each in files if each in parts or filenames.is_settings(each.name)]
        yield Candidate(folder.path, folder.path, own)
        tensors = [each for each in tensors if each not in parts]
    yield from (_of_entries([each]) for each in tensors)


def _of_entries(entries: list[Entry], *, is_numbered: bool = False) -> Candidate:
    weights = min(entries, key=lambda each: filenames.is_training_state(each.name))
    is_own_folder = len(entries) == 1 and weights.is_folder
    root = weights.path if is_own_folder else weights.path.parent
    made = Candidate(weights.path, root, entries, _step_in(weights.name, is_numbered), is_numbered)
    made.is_export = is_numbered and is_named_as_an_extract(weights)
    return made


def _step_in(name: str, is_numbered: bool) -> int | None:
    """An epoch or a date is no step."""
    numbers = numbers_in(name)
    if numbers.clock == 0 or (numbers.only_numbers_saves and not numbers.unexplained):
        return numbers.step[-1]
    is_plain = is_numbered and numbers.clock is None and len(numbers.unexplained) == 1
    return numbers.unexplained[0] if is_plain else None


def _insert_by_time(run: Run, unnumbered: list[Candidate]) -> None:
    """Put each save such as `last.ckpt` after the newest step that was written before it."""
    steps = list(run.checkpoints)
    usual_bytes = max((each.size_bytes for each in steps), default=0)
    for each in sorted(unnumbered, key=lambda each: -each.last_change_s):
        if each.path != run.path and is_named_as_a_copy(each.entries[0]):
            each.is_export = is_named_as_an_extract(each.entries[0])
        else:
            each.is_export = each.size_bytes < _EXPORT_SHARE * usual_bytes
        earlier = [step for step in steps if step.last_change_s <= each.last_change_s]
        run.checkpoints.insert(run.checkpoints.index(earlier[-1]) + 1 if earlier else 0, each)
    if all(each.is_export for each in run.checkpoints):
        for each in run.checkpoints:
            each.is_export = False
