"""A verification: which checkpoints are whole, what is wrong, and what cannot be seen."""

import posixpath
from collections.abc import Iterator, Sequence

from ckptbench.analysis.schema import Case, CheckedCheckpoint, Flaw, Verification
from ckptbench.report.document import Block, Heading, Line, Table, Tone
from ckptbench.report.figures import NONE
from ckptbench.report.formats.junit import TestCase
from ckptbench.units import counted, format_duration, format_size, listed

_MOST_NAMED, _MOST_ROWS, _RECENT_S, _DAY_S = 5, 50, 900, 86_400
_DEPTHS = {
    "checksums": "all data, by CRC",
    "values": "all data, CRC if stored",
    "structure": "structure only",
    "names": "file names only",
}
_STATES: dict[str, tuple[str, Tone]] = {
    "whole": ("whole", ""),
    "damaged": ("damaged", "bad"),
    "in-progress": ("in progress", "wary"),
    "unfinished": ("unfinished", "wary"),
    "not-checked": ("not checked", "wary"),
}
_OTHER_STATES = {
    "in-progress": "is still being written",
    "unfinished": "has a temporary name or was never registered, so no job resumes from it",
    "not-checked": "was not checked, because its format is not known",
}


def page(case: Case) -> Iterator[Block]:
    verification = case.verification
    assert verification
    if verification.checkpoints or verification.pointer_flaws:
        yield from opening(case)
        yield from details(case)


def opening(case: Case) -> Iterator[Block]:
    verification = case.verification
    assert verification
    sentences = damage(verification)
    yield Heading(answer(verification), "bad" if sentences else "")
    yield from (Line(sentence, "bad") for sentence in sentences[:_MOST_NAMED])
    if sentences[_MOST_NAMED:]:
        yield Line(f"The JSON names {len(sentences) - _MOST_NAMED:,} more.", "bad")
    if sentence := too_old(verification):
        yield Line(sentence[0].upper() + sentence[1:], "bad")
    yield from (Line(sentence, "wary") for sentence in _others(verification)[:_MOST_NAMED])


def details(case: Case) -> Iterator[Block]:
    verification = case.verification
    assert verification
    rows = verification.checkpoints
    shown = [each for each in rows[:-_MOST_ROWS] if each.state != "whole"] + rows[-_MOST_ROWS:]
    if shown:
        headers = ("checkpoint", "state", "checked", "stack", "step", "size", "age")
        yield Table(headers, [_row(verification, each) for each in shown], left=4)
    if len(shown) < len(rows):
        yield Line(f"{len(rows) - len(shown):,} more are whole; the JSON lists all.", "quiet")
    yield from (Line(sentence, "quiet") for sentence in limits(verification))


def answer(verification: Verification) -> str:
    whole = len(verification.in_state("whole"))
    total = whole + len(verification.in_state("damaged") + verification.in_state("not-checked"))
    if not total:
        return "No checkpoint is complete yet."
    how = ", judged by structure alone" if verification.is_quick else ""
    if total == 1:
        count = "The one checkpoint is whole" if whole else "No checkpoint is known to be whole"
    elif whole == total:
        count = f"{'Both' if total == 2 else f'All {total:,}'} checkpoints are whole"
    else:
        count = f"{whole:,} of {total:,} checkpoints {'is' if whole == 1 else 'are'} whole"
    if not whole:
        return "No checkpoint is whole." if verification.in_state("damaged") else f"{count}."
    if not (newest := verification.newest):
        return f"{count}{how}, but no job resumes from an export."
    age_s = verification.age_s(newest)
    written = "" if age_s is None else f", written {_age(age_s)} ago"
    return (
        f"{count}{how}. {'It' if total == 1 else 'The newest whole one'} is {newest.name}{written}."
    )


def damage(verification: Verification) -> list[str]:
    """Say what is wrong, the newest checkpoint first."""
    damaged = reversed(verification.in_state("damaged"))
    pointers = [f"The pointer {each.file} {each.what}." for each in verification.pointer_flaws]
    return [*map(damage_of, damaged), *pointers]


def damage_of(checkpoint: CheckedCheckpoint) -> str:
    flaws = [_flaw(each, checkpoint) for each in checkpoint.flaws if each.kind != "missing"]
    missing = [each for each in checkpoint.flaws if each.kind == "missing"]
    if len(missing) > 1:
        flaws.append(f"it lacks {listed([each.file for each in missing], 3)}")
    else:
        flaws += (_flaw(each, checkpoint) for each in missing)
    return f"{checkpoint.name} is damaged: {listed(flaws, 3, '; ')}."


def too_old(verification: Verification) -> str | None:
    if verification.max_age_s is None:
        return None
    limit, age_s = _age(verification.max_age_s), verification.age_s(verification.newest)
    if not verification.newest:
        return f"there is no whole checkpoint, and --max-age asks for one within {limit}."
    if age_s is None:
        return "the storage does not report the checkpoints' age, which --max-age needs."
    if age_s > verification.max_age_s:
        return f"the newest whole checkpoint is {_age(age_s)} old, and --max-age is {limit}."
    return None


def passed_over(verification: Verification) -> list[str]:
    return [*damage(verification), *_others(verification)]


def limits(verification: Verification) -> Iterator[str]:
    """Say what could be wrong with a whole checkpoint all the same."""
    whole = verification.in_state("whole")
    if verification.is_quick and whole:
        yield "--quick read no tensors, so it cannot see flipped bits, lost blocks or NaN."
    if unprotected := _names(name for each in whole for name in each.unprotected_files):
        has_tensors = any(each.depth == "values" for each in whole)
        zeros = (
            " Lost data that looks like whole rows of zeros cannot be seen either."
            if has_tensors
            else ""
        )
        yield f"No checksum covers {unprotected}, so a flipped bit there cannot be seen.{zeros}"
    if any(each.stack == "ckptbench" for each in whole):
        yield "`ckptbench restore` compares every byte of a checkpoint that ckptbench wrote."
    if unchecked := _names(name for each in whole for name in each.unchecked_files):
        yield f"Not checked, because their format is not known: {unchecked}."
    if lone := [each.name for each in whole if each.may_lack_files]:
        yield (
            f"A missing file that the job itself would add cannot be seen in {listed(lone, 3)}, "
            "with no similar checkpoint to compare with."
        )
    for each in verification.in_state("damaged"):
        age_s = verification.age_s(each)
        is_short = all(flaw.kind in ("missing", "empty", "cut-off") for flaw in each.flaws)
        if is_short and age_s is not None and age_s < _RECENT_S:
            yield f"{each.name} changed {_age(age_s)} ago, but no process seems to be writing it."


def tests(case: Case) -> Iterator[TestCase]:
    verification = case.verification
    assert verification
    for each in verification.checkpoints:
        if each.state == "damaged":
            yield TestCase(case.location, each.name, damage_of(each), "failure", each.flaws[0].kind)
        elif each.state == "whole":
            yield TestCase(case.location, each.name, f"It is whole: {_DEPTHS[each.depth]}.")
        else:
            yield TestCase(
                case.location, each.name, f"It {_OTHER_STATES[each.state]}.", "skipped", each.state
            )
    for flaw in verification.pointer_flaws:
        yield TestCase(case.location, flaw.file, f"It {flaw.what}.", "failure", flaw.kind)
    if verification.max_age_s is not None:
        why = too_old(verification)
        yield TestCase(
            case.location, "--max-age", why or answer(verification), why and "failure", "age"
        )


def _others(verification: Verification) -> list[str]:
    rows = (each for each in reversed(verification.checkpoints) if each.state in _OTHER_STATES)
    return [f"{each.name} {_OTHER_STATES[each.state]}." for each in rows]


def _flaw(flaw: Flaw, checkpoint: CheckedCheckpoint) -> str:
    is_itself = flaw.file in ("", posixpath.basename(checkpoint.name))
    return f"{'it' if is_itself else flaw.file} {flaw.what}"


def _names(names: Iterator[str]) -> str:
    """The files with tensors come first, since those matter most."""
    distinct = sorted(set(names), key=lambda name: (name.endswith((".json", "metadata")), name))
    return listed(distinct, 3) + (
        " files" if len(distinct) > 4 else " file" if len(distinct) > 3 else ""
    )


def _age(seconds: float) -> str:
    if seconds >= 2 * _DAY_S:
        return counted(round(seconds / _DAY_S), "day")
    unit_s = 360 if seconds >= 7200 else 60 if seconds >= 300 else 1
    return format_duration(max(round(seconds / unit_s), 1) * unit_s)


def _row(verification: Verification, checkpoint: CheckedCheckpoint) -> Sequence[str | Line]:
    age_s = verification.age_s(checkpoint)
    return (
        f"{checkpoint.name} (export)" if checkpoint.is_export else checkpoint.name,
        Line(*_STATES[checkpoint.state]),
        _DEPTHS[checkpoint.depth] if checkpoint.state in ("whole", "not-checked") else NONE,
        checkpoint.stack or NONE,
        NONE if checkpoint.step is None else f"{checkpoint.step:,}",
        format_size(checkpoint.size_bytes),
        NONE if age_s is None else _age(age_s),
    )
