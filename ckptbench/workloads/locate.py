"""Find the one checkpoint in a folder that may hold several steps, runs or copies."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from ckptbench.errors import UsageError
from ckptbench.units import format_size, listed
from ckptbench.workloads import filenames
from ckptbench.workloads.dcp_metadata import METADATA
from ckptbench.workloads.listing import Entry, files_of
from ckptbench.workloads.numbering import numbers_in
from ckptbench.workloads.siblings import (
    are_one_job,
    is_named_as_a_copy,
    is_only_for_resuming,
    rivals_among,
    without_copies,
)
from ckptbench.workloads.steps import Step, newest_whole, pointed_at, series_among

NEWEST, WHOLE = "newest", "whole"
"""The values of `--read-as`."""
PIPELINE_INDEX = "model_index.json"


@dataclass(frozen=True)
class Found:
    root: Path
    files: dict[str, int]
    """Sizes by path within `root`."""
    how: str = ""
    """The way from the user's folder to it, as the start of a sentence that ends in "is "."""
    left_out: tuple[Path, ...] = ()
    """What else holds data, other steps apart."""
    among_steps: bool = False


def find_checkpoint(folder: Entry, read_as: str | None) -> Found:
    return _whole(folder) if read_as == WHOLE else _find(folder, read_as)


def is_hub_cache(folder: Entry) -> bool:
    return {"snapshots", "blobs"} <= folder.children.keys()


def _find(folder: Entry, read_as: str | None) -> Found:
    if is_hub_cache(folder):
        return _in_hub_cache(folder, read_as)
    entries = [each for each in folder.children.values() if not each.linked_sibling()]
    holders = [each for each in entries if each.holds_state]
    kept = without_copies(holders)
    copies = [each for each in holders if each not in kept]
    if _is_one_checkpoint(folder, holders):
        return _leaving_out(_whole(folder, copies), copies)
    candidates = holders or [each for each in entries if each.is_folder and each.size_bytes]
    if found := _among_steps(folder, candidates, read_as):
        return found
    if len(kept) == 1 and kept[0].is_folder and not _has_an_index(folder):
        return _leaving_out(_find(kept[0], read_as), copies)
    return _leaving_out(_among_runs(folder, kept, copies, read_as), copies)


def _whole(folder: Entry, without: Sequence[Entry] = ()) -> Found:
    entries = [each for each in folder.children.values() if each not in without]
    links = [each for each in entries if each.is_folder and each.is_link]
    files = files_of(each for each in entries if each not in links)
    elsewhere = tuple(each.path for each in links if not each.linked_sibling())
    return Found(folder.path, files, left_out=elsewhere)


def _leaving_out(found: Found, entries: Sequence[Entry]) -> Found:
    return replace(found, left_out=(*found.left_out, *(each.path for each in entries)))


def _is_one_checkpoint(folder: Entry, holders: Sequence[Entry]) -> bool:
    """Tell whether a folder has files that only a checkpoint's own folder has."""
    if {METADATA, PIPELINE_INDEX} & folder.children.keys():
        return not any(
            numbers_in(each.name).clock is not None and each.is_folder for each in holders
        )
    files = [each.name for each in holders if not each.is_folder]
    if not any(filenames.is_training_state(name) and not numbers_in(name).step for name in files):
        return False
    # `optimizer.pt` may lie beside the weights of many epochs, and Accelerate numbers its parts.
    numbered = [each for each in holders if not each.name.startswith("custom_checkpoint")]
    steps, is_sure = series_among(numbered)
    return len(steps) < 2 or not is_sure


def _has_an_index(folder: Entry) -> bool:
    return any(name.lower().endswith(".index.json") for name in folder.children)


def _in_hub_cache(folder: Entry, read_as: str | None) -> Found:
    snapshots = folder.children["snapshots"].children
    names = [name for name, each in snapshots.items() if each.is_folder]
    with suppress(UsageError, KeyError):
        if (main := folder.children["refs"].children["main"].text().strip()) in names:
            names = [main]
    if not names:
        raise UsageError("it is a Hugging Face cache with no snapshot")
    if len(names) > 1:
        raise UsageError(
            f"it is a Hugging Face cache with the snapshots {listed(names, 3)}, and no refs/main "
            f"to choose by; give one, such as {snapshots[names[0]].path}"
        )
    found = _find(snapshots[names[0]], read_as)
    return replace(found, how=f"a Hugging Face cache. Its snapshot {names[0][:12]} is {found.how}")


def _among_steps(folder: Entry, entries: Sequence[Entry], read_as: str | None) -> Found | None:
    steps, is_sure = series_among(entries)
    if pointed := pointed_at(folder, entries, steps):
        pointer, step = pointed
        which = f"The one that {pointer} names"
    elif not steps or (not is_sure and _has_an_index(folder)):
        return None
    elif not is_sure and read_as != NEWEST:
        raise _two_readings(steps, "steps", "--read-as newest")
    else:
        place = newest_whole(folder, steps)
        step, which = steps[place], "Its newest"
        if place < len(steps) - 1:
            which = f"{steps[-1][0].name} looks unfinished or partial. The newest whole one"
    in_a_step = {entry for each in (step, *steps) for entry in each}
    others = [entry for entry in entries if entry not in in_a_step]
    if len(steps) < 2 and others and _is_beside_its_step(step, others):
        return None
    kept = without_copies(step)
    if len(steps) == 1 and sum(each.is_folder for each in kept) > 1:
        return None  # The number that they share is a setting of several runs.
    if not any(map(filenames.is_training_state, files_of(kept))):
        # Some jobs keep the weights of every step, and the optimizer of only the last.
        kept += [each for each in others if is_only_for_resuming(each)]
        others = [each for each in others if each not in kept]
    is_one_folder = len(kept) == 1 and kept[0].is_folder
    found = _find(kept[0], read_as) if is_one_folder else Found(folder.path, files_of(kept))
    if len(steps) > 1:
        named = listed([each.name for each in kept], 2)
        how = f"a folder of several steps ({len(steps):,}). {which}, {named}, is {found.how}"
        found = replace(found, how=how)
    copies = [each for each in step if each not in kept]
    return _leaving_out(replace(found, among_steps=True), [*copies, *others])


def _is_beside_its_step(step: Step, others: Sequence[Entry]) -> bool:
    """Tell whether a folder's only step is just a part of what the same save wrote."""
    if not step[0].is_folder:
        return not all(map(is_named_as_a_copy, others))
    return filenames.is_inner_folder(step[0].files) and not any(each.is_folder for each in others)


def _among_runs(
    folder: Entry, entries: Sequence[Entry], copies: Sequence[Entry], read_as: str | None
) -> Found:
    """Read a folder with no steps of its own. Its entries are runs, or one checkpoint's parts."""
    is_a_step = numbers_in(folder.name).clock == 0 or folder.name.startswith("checkpoint-")
    inner = {each: _find(each, read_as) for each in entries if each.is_folder}
    runs = [each for each, found in inner.items() if found.among_steps]
    if len(runs) > 1 and are_one_job(runs):
        return _newest_of_each(folder, {each: inner[each] for each in runs}, copies)
    if len(runs) == 1 and not is_a_step:
        return _leaving_out(inner[runs[0]], [each for each in entries if each not in runs])
    is_one_model = "config.json" in folder.children or _has_an_index(folder)
    rivals = runs if len(runs) > 1 else rivals_among(entries, is_one_model=is_one_model)
    if not rivals or is_a_step:
        return _whole(folder, copies)
    if read_as != NEWEST:
        raise _two_readings(
            [[rival] for rival in rivals], "checkpoints", f"--workload {rivals[-1].path}"
        )
    newest = max(rivals, key=lambda each: each.last_change_s)
    found = inner.get(newest) or Found(folder.path, files_of([newest]))
    how = f"a folder of several checkpoints. The last to change, {newest.name}, is {found.how}"
    return _leaving_out(replace(found, how=how), [each for each in entries if each is not newest])


def _newest_of_each(folder: Entry, parts: dict[Entry, Found], copies: Sequence[Entry]) -> Found:
    """Join the newest steps of folders such as `model/` and `optimizer/`."""
    files = _whole(folder, [*copies, *parts]).files
    for found in parts.values():
        above = found.root.relative_to(folder.path)
        files |= {str(above / name): size for name, size in found.files.items()}
    names = listed([each.name for each in parts], 3)
    how = f"a folder with steps in {names}. The newest of each, together, is "
    return Found(folder.path, files, how, among_steps=True)


def _two_readings(steps: Sequence[Step], plural: str, to_take_one: str) -> UsageError:
    names = listed([step[0].name for step in steps], 3)
    sizes = [sum(files_of(step).values()) for step in steps]
    return UsageError(
        f"{names} may be {len(steps):,} {plural}, the last of {format_size(sizes[-1])}, or the "
        f"parts of one checkpoint of {format_size(sum(sizes))}. Give {to_take_one} for the first "
        "reading, or --read-as whole for the second"
    )
