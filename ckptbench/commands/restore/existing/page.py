"""Loads of a user's files: which way starts the replicas fastest, and how to ask for it."""

from collections.abc import Iterator, Sequence

from ckptbench.analysis.caseruns import CaseRun
from ckptbench.analysis.comparison.axes import Axes, label
from ckptbench.analysis.comparison.contrast import contrast
from ckptbench.analysis.figures.metrics import METRICS
from ckptbench.analysis.schema import Case
from ckptbench.report import phrases
from ckptbench.report.document import Block, Heading, Line, ShellLine, Table
from ckptbench.report.figures import NONE, duration, rate, times
from ckptbench.specs.ways import SHARE, WAYS
from ckptbench.units import counted, format_size, listed

_LOAD = METRICS["load_s"]
_OTHER_FORMATS = {
    "read": "That is how a loader reads by default.",
    "prefetch": "To get that, read the files once on each host with many threads, before the load.",
    "share": "To get that, let each rank read a part, and pass it on with torch.distributed.",
}


def page(runs: Sequence[CaseRun]) -> Iterator[Block]:
    sound = [run for run in runs if not run.fault]
    if not sound or any(run.case.exit_code == 4 for run in runs):
        yield Heading("The loads failed, so no load method is recommended.", "bad")
        return
    for alike in _by_other_settings(sound).values():
        yield from _answer(sorted(alike, key=lambda run: _LOAD.cost(run.case) or 0))
    headers = ("case", "last rank ready", "from storage", "× its size", "MB/s")
    names = [label(point) for point in Axes(sound).points]
    yield Table(headers, [_row(name, run.case) for name, run in zip(names, sound, strict=True)])
    yield Line(_checks(sound), "quiet")
    yield from _wholeness(sound[0].case)
    if any(run.case.is_bounded for run in sound):
        yield Line(
            "The ranks do not have the memory to hold it, so they loaded it together, 256 MiB "
            "at a time.",
            "quiet",
        )


def _by_other_settings(runs: Sequence[CaseRun]) -> dict[str, list[CaseRun]]:
    groups: dict[str, list[CaseRun]] = {}
    for run, point in zip(runs, Axes(runs).points, strict=True):
        others = {name: value for name, value in point.items() if name != "safetensors_load"}
        groups.setdefault(label(others), []).append(run)
    return groups


def _answer(ranked: Sequence[CaseRun]) -> Iterator[Block]:
    best, case = ranked[0], ranked[0].case
    way = WAYS[case.config.safetensors_load]
    ready = f"{counted(case.config.ranks, 'rank')} can load {format_size(case.payload_bytes)}"
    first = f"{ready} in {duration(_LOAD.cost(case))}, with {way.title} ({way.name})."
    behind = [run for run in ranked[1:] if contrast(_LOAD, [best], [run]).is_clear()]
    level = [run.case.config.safetensors_load for run in ranked[1:] if run not in behind]
    if behind:
        leads = [f"{_lead(case, run.case)} as {run.case.config.safetensors_load}" for run in behind]
        first += f" That is {'' if level else 'the fastest load method: '}{listed(leads)}."
    if level:
        first += f" It is not clearly ahead of {listed(level, separator=' or ')}."
    yield Heading(first)
    if traffic := phrases.traffic(case):
        yield Line(traffic)
    elif case.storage.durability != "none":
        yield Line(
            f"A mount of {case.storage.filesystem} does not report how many bytes it delivered."
        )
    if (
        behind
        and case.config.engine_spec.has_load_methods
        and case.config.store_kind.is_file_system
        and not case.has_training_state
    ):
        yield from (ShellLine(f"  {name}: {text}") for name, text in way.spellings.items())
    elif behind and way.name in _OTHER_FORMATS:
        yield Line(_OTHER_FORMATS[way.name])
    if way is SHARE and case.config.device == "cuda":
        yield Line("The ranks passed the bytes on through gloo, and NCCL may be faster.", "quiet")


def _lead(best: Case, other: Case) -> str:
    return f"{times((_LOAD.cost(other) or 0) / (_LOAD.cost(best) or 1))} as fast"


def _row(name: str, case: Case) -> Sequence[str]:
    summary = case.summary
    delivered = summary.read_times_payload and summary.read_times_payload * case.payload_bytes
    return (
        name.replace("safetensors-load ", "") or case.config.safetensors_load,
        duration(_LOAD.cost(case)),
        format_size(delivered) if delivered else NONE,
        f"{summary.read_times_payload:.2f}" if delivered else NONE,
        rate(summary.read_mb_s),
    )


def _checks(runs: Sequence[CaseRun]) -> str:
    cases = [run.case for run in runs]
    loads = sum(len(case.loads) for case in cases)
    what = phrases.setting(cases[0])
    if loads == 1 and cases[0].config.ranks == (cases[0].config.tp or 1):
        return f"{what}. Each byte was loaded only once, so no checksums could be compared."
    return f"{what}. All ranks agree by checksum, in {counted(loads, 'load')}."


def _wholeness(case: Case) -> Iterator[Line]:
    if case.unchecked_files:
        yield Line(
            f"Not checked for truncation: {counted(case.unchecked_files, 'file')} of a format "
            "that ckptbench cannot check.",
            "wary",
        )
    elif case.unchecked_files == 0:
        yield Line("No checkpoint file is cut off. The tensors' values were not checked.", "quiet")
