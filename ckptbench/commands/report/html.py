"""Lay out the report: the conclusions and one chart first, and the details folded away."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from markupsafe import Markup
from plotly.offline import get_plotlyjs

from ckptbench.analysis.caseruns import CaseRun, case_runs
from ckptbench.analysis.caveats import caveats
from ckptbench.analysis.comparison.axes import labels_of
from ckptbench.analysis.comparison.compare import compare
from ckptbench.analysis.comparison.identity import definition, frozen, surroundings
from ckptbench.analysis.schema import Case, Diagnosis, Result
from ckptbench.analysis.warnings import warning_kind
from ckptbench.commands import actions
from ckptbench.commands.diagnose import charts as diagnosischarts
from ckptbench.commands.diagnose import page as diagnosis
from ckptbench.commands.fixcode import fix_code
from ckptbench.commands.record import charts as recordingcharts
from ckptbench.commands.record import page as recording
from ckptbench.commands.report import page as result_page
from ckptbench.commands.report.views import first_verdicts, view_of
from ckptbench.report import phrases, system
from ckptbench.report.conclusions import opening
from ckptbench.report.document import Block, Heading, Line, Table
from ckptbench.report.figures import setting, setting_name
from ckptbench.report.html import charts, overtime
from ckptbench.report.html.charts import Chart
from ckptbench.report.html.templates import render
from ckptbench.units import counted, format_size


class Section(NamedTuple):
    title: str
    caption: str = ""
    charts: Sequence[Chart] = ()
    """The reader picks one."""
    blocks: Sequence[Block] = ()
    is_open: bool = False


def to_html(results: Sequence[Result]) -> str:
    series = _series(results)
    names = labels_of([each[-1] for each in series])
    latest = {name: each[-1] for name, each in zip(names, series, strict=True)}
    sound = {name: run for name, run in latest.items() if not run.fault}
    shown = list({id(run.result): run.result for run in latest.values()}.values()) or results
    trends = [
        charts.trend(name, good)
        for name, each in zip(names, series, strict=True)
        if len(good := [run for run in each if not run.fault]) > 1
    ]
    sections = list(_sections(latest, sound, trends, shown, _every_run(names, series)))
    first = list(_opening(shown, list(latest.values())))
    if diagnosed := next((result for result in reversed(results) if result.diagnosis), None):
        assert diagnosed.diagnosis
        first = [
            *diagnosis.opening(diagnosed, diagnosed.diagnosis),
            *system.tested([*sound.values()]),
            *phrases.conditions(caveats([run for run in sound.values() if run.sandbox]), ()),
            *_origins(shown, sound.values()),
        ]
        folded = (section._replace(is_open=False) for section in sections)
        sections = [*_evidence(diagnosed.diagnosis), *folded]
    if recordings := {name: run for name, run in latest.items() if run.case.job}:
        sections = [*_recording_sections(recordings), *sections]
    if evidence := actions.evidence_in(results):
        first = [*actions.page(evidence), *_origins(results, ())]
        sections = [*_sections_of_a_job(results, recordings)]
    return render(
        "page.html.jinja",
        title="Checkpoint storage report",
        opening=first,
        sections=[section for section in sections if section.charts or section.blocks],
        plotly=Markup(get_plotlyjs()),
    )


def _opening(results: Sequence[Result], latest: list[CaseRun]) -> Iterator[Block]:
    """Several results lead with their comparison. But no verdict is ever left out."""
    sound = [run for run in latest if not run.fault]
    if len(results) == 1 and (view := view_of(latest)):
        yield from view.opening(latest)
    elif view := view_of(verdicts := first_verdicts(latest)):
        yield from view.opening(verdicts)
        if others := [run for run in latest if run not in verdicts]:
            yield from _opening([run.result for run in others], others)
            return
    elif len(sound) > 1:
        yield from opening(compare(sound), sound)
    else:
        yield Heading(phrases.answer(sound[0].case) if sound else "No case succeeded.")
        yield from system.tested(sound)
        yield from phrases.conditions(caveats(sound), sound)
    yield from _origins(results, sound)


def _recording_sections(recordings: dict[str, CaseRun]) -> Iterator[Section]:
    drawn = (recordingcharts.steps(name, run.case) for name, run in recordings.items())
    yield Section(
        "Steps and saves",
        "Each point is the time of one step, including any save before it. In a long job, a "
        "point shows the longest of several steps.",
        list(filter(None, drawn)),
        is_open=True,
    )
    for name, run in recordings.items():
        title = "Checkpoints" if len(recordings) == 1 else f"Checkpoints of {name}"
        blocks = [*recording.details(run.case), *fix_code(run.case)] if run.case.saves else []
        yield Section(title, blocks=blocks, is_open=len(recordings) == 1)


def _sections_of_a_job(
    results: Sequence[Result], recordings: dict[str, CaseRun]
) -> Iterator[Section]:
    for run in recordings.values():
        yield Section("The recording", blocks=[*recording.opening(run.case)], is_open=True)
    yield from (each._replace(is_open=False) for each in _recording_sections(recordings))
    for result in (each for each in results if each.command != "record"):
        title = "The diagnosis" if result.diagnosis else f"The {result.command}"
        yield Section(title, blocks=[*result_page.measured(result)])
    yield Section("Environment", blocks=[*_environment(results)])


def _evidence(found: Diagnosis) -> Iterator[Section]:
    if found.job:
        return
    yield Section(
        "Where the time goes",
        "Each bar adds one layer. The largest fall shows where the throughput is lost.",
        [diagnosischarts.ladder(found)] if found.save.evidence.ladder else [],
        [*diagnosis.ladder(found)],
        is_open=True,
    )
    yield Section(
        "Throughput by number of connections",
        "Measured with plain files. Where the line rises, more connections help. Where it is "
        "flat, something else is the limit.",
        [diagnosischarts.curve(found)] if found.save.evidence.curve else [],
        [*diagnosis.curve(found)],
        is_open=True,
    )


def _origins(results: Sequence[Result], sound: Iterable[CaseRun]) -> Iterator[Block]:
    yield from (Line(alarm, "bad") for alarm in _alarms(results, sound))
    yield from system.hosts(results)
    for result in results:
        yield Line(f"Run {result.run_id}. {phrases.origin(result)}", "quiet")


def _series(results: Sequence[Result]) -> list[list[CaseRun]]:
    """Group the runs of the same work on the same storage, oldest first."""
    series: dict[object, list[CaseRun]] = {}
    for run in case_runs(results):
        place = run.case.storage.mount_point or surroundings(run)["endpoint"]
        series.setdefault((run.case.id, place, frozen(definition(run))), []).append(run)
    return [sorted(each, key=lambda run: run.started) for each in series.values()]


def _every_run(names: Sequence[str], series: Sequence[list[CaseRun]]) -> dict[str, Case]:
    """Name each run of each case, oldest first."""
    named = [
        (run.started, f"{name}, {run.result.run_id}" if len(runs) > 1 else name, run.case)
        for name, runs in zip(names, series, strict=True)
        for run in runs
    ]
    return {name: case for _, name, case in sorted(named, key=lambda each: each[0])}


def _alarms(results: Iterable[Result], sound: Iterable[CaseRun]) -> Iterator[str]:
    """Yield what a reader must know before the first figure."""
    yield from (problem for result in results for problem in phrases.problems(result))
    warnings = phrases.warnings(run.case for run in sound)
    yield from (text for code, text in warnings if warning_kind(code).severity == "alarm")


def _sections(
    latest: dict[str, CaseRun],
    sound: dict[str, CaseRun],
    trends: list[Chart],
    results: Sequence[Result],
    every_run: dict[str, Case],
) -> Iterator[Section]:
    if len(latest) > 1 or all(run.case.is_a_benchmark for run in latest.values()):
        yield Section(
            "Stall, save and load",
            "Stall is how long training waits for a checkpoint, save is the time until it is "
            "durable, and load is a restore. Shorter is better. The bars show medians, and the "
            "whiskers show the range.",
            [charts.costs(sound)] if sound else [],
            [next(result_page.overview(list(latest.values())))],
            is_open=True,
        )
    singly = (overtime.of_one(name, run.case) for name, run in latest.items())
    yield Section(
        "Over time",
        "Each dot is the throughput of one save or load. The chart of a single run also shows the "
        "mean latency of its requests. In a long run, bars show the bytes moved, idle time "
        "included.",
        [*overtime.of_several(every_run), *filter(None, singly)],
        is_open=any(r.case.summary.drop or r.case.config.duration_s for r in latest.values()),
    )
    yield Section(
        "Timeline of ranks",
        "A checkpoint takes as long as its slowest rank. Gaps are training and verification.",
        [chart for name, run in latest.items() if (chart := charts.ranks(name, run.case))],
    )
    yield Section(
        "Request latency",
        "The share of requests that finished within a time. Further left is better.",
        [chart for name, run in sound.items() if (chart := charts.latencies(name, run.case))],
    )
    yield Section(
        "Throughput over a sweep", "Higher is better.", [*charts.sweeps([*sound.values()])]
    )
    yield Section("Trend", "The median of each run. The other charts show the newest.", trends)
    warnings = phrases.warnings(run.case for run in latest.values())
    yield Section("Warnings", blocks=[Table(("code", ""), warnings, left=2)] if warnings else [])
    yield Section("Cases", blocks=[*_cases(sound)])
    yield Section("Environment", blocks=[*_environment(results)])


def _cases(sound: dict[str, CaseRun]) -> Iterator[Block]:
    for name, run in sound.items():
        if not run.case.is_a_benchmark:
            continue
        yield Heading(name if name == run.case.id else f"{name} ({run.case.id})")
        yield Line(f"{phrases.answer(run.case)} {phrases.setting(run.case)}.")
        yield from result_page.details(run.case)
        settings = definition(run) | surroundings(run)
        known = ((k, v) for k, v in settings.items() if v not in (None, ""))
        yield Line("; ".join(f"{setting_name(k)}: {setting(k, v)}" for k, v in known), "quiet")


def _environment(results: Sequence[Result]) -> Iterator[Block]:
    hosts = {
        (
            host.name,
            host.system,
            f"{host.cpus:g} × {host.cpu}",
            f"{counted(len(host.gpus), 'GPU')}: {host.gpus[0].name}" if host.gpus else "none",
            format_size(host.memory_bytes),
        ): None
        for result in results
        for host in result.environment.hosts
    }
    if hosts:
        yield Table(("host", "system", "CPU", "GPUs", "memory"), list(hosts), left=4)
    versions = (f"{k} {v}" for result in results for k, v in result.environment.versions.items())
    if text := ", ".join(dict.fromkeys(versions)):
        yield Line(text, "quiet")
