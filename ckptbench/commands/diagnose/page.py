"""A diagnosis: the limit and what to change in a few sentences, and then the evidence."""

from collections.abc import Iterator

from ckptbench.analysis.caseruns import case_runs
from ckptbench.analysis.caveats import caveat_line, caveats
from ckptbench.analysis.schema import Diagnosis, Evidence, Finding, Ratio, Result
from ckptbench.commands.diagnose import jobpage
from ckptbench.commands.diagnose.configfile import flags_for
from ckptbench.commands.diagnose.limits import SMALL_REQUEST_BYTES, is_high
from ckptbench.report.document import Block, Heading, Line, ShellLine, Table
from ckptbench.report.figures import NONE, duration, rate, times
from ckptbench.units import counted, format_size

RUNGS = {
    "storage": "the storage alone",
    "client": "with your settings",
    "engine": "with your engine",
    "strategy": "with your strategy",
}
_LIMITS = {
    "total-bandwidth": "the total bandwidth",
    "per-connection": "the speed of each connection",
    "latency": "the latency of requests",
    "client-cpu": "the client's CPU",
    "engine": "the engine",
}
# Advice for one phase mentions the other if that keeps less than this share of its rate.
_WORTH_SAYING = 0.9


def page(result: Result, diagnosis: Diagnosis) -> Iterator[Block]:
    yield from opening(result, diagnosis)
    if diagnosis.job:
        return
    yield from ladder(diagnosis)
    yield from curve(diagnosis)


def opening(result: Result, diagnosis: Diagnosis) -> Iterator[Block]:
    """Yield the answer: the limits, what they mean, the advice and the caveats."""
    if diagnosis.job:
        yield from jobpage.answer(diagnosis, diagnosis.job)
        yield from _caveats(result, diagnosis)
        yield from jobpage.table(diagnosis.job)
        return
    save, load = diagnosis.save, diagnosis.load
    yield Heading(_headline(save, load))
    alike = (save.limit, save.cap, save.doubt) == (load.limit, load.cap, load.doubt)
    for phase, finding in diagnosis.findings.items():
        if finding.limit != "unclear":
            yield Line(f"{phase.capitalize()}s: {_evidence(finding)}")
        if not (alike and phase == "save"):
            subject = "It" if alike else f"The {phase}s' limit"
            yield Line(_meaning(finding, subject))
    yield from _advice(diagnosis)
    yield from _caveats(result, diagnosis)


def _caveats(result: Result, diagnosis: Diagnosis) -> Iterator[Block]:
    yield from (Line(note, "wary") for note in diagnosis.notes)
    cautions = [text for text in caveats(case_runs([result])[-1:]) if "model's size" not in text]
    if 0 < diagnosis.ladder_bytes < diagnosis.full_bytes:
        measured, full = format_size(diagnosis.ladder_bytes), format_size(diagnosis.full_bytes)
        cautions.insert(0, f"with about {measured} of the checkpoint's {full}")
    if cautions:
        yield Line(caveat_line(cautions), "wary")


def ladder(diagnosis: Diagnosis) -> Iterator[Block]:
    """Yield the table of the rungs, and the shares of a save."""
    saves, loads = (each.evidence.ladder for each in diagnosis.findings.values())
    if not saves:
        return
    rows = [
        (
            f"{RUNGS.get(save.name, save.name)} ({save.what})",
            rate(save.mb_s),
            times(save.mb_s / saves[0].mb_s),
            rate(load.mb_s),
            times(load.mb_s / loads[0].mb_s),
        )
        for save, load in zip(saves, loads, strict=False)
    ]
    yield Table(("the same bytes through", "save MB/s", "ratio", "load MB/s", "ratio"), rows)
    shares = ", ".join(f"{name} {share:.0%}" for name, share in diagnosis.shares.items())
    yield Line(f"Shares of a save's time, which can overlap: {shares}.", "quiet")


def curve(diagnosis: Diagnosis) -> Iterator[Block]:
    """Yield the table of the rate against requests in flight, and the number of trials."""
    saves, loads = (each.evidence for each in diagnosis.findings.values())
    rows = []
    for save, load in zip(saves.curve, loads.curve, strict=False):
        label = f"{save.connections:,}"
        if save.connections == saves.connections:
            label += " (yours)"
        rows.append((label, rate(save.mb_s), rate(load.mb_s)))
    if rows:
        yield Table(("requests in flight for each rank", "save MB/s", "load MB/s"), rows)
    effort = f"{counted(diagnosis.trials, 'trial')}, within {duration(diagnosis.time_limit_s)}"
    yield Line(f"From {effort}. Every load was verified.", "quiet")


def _headline(save: Finding, load: Finding) -> str:
    saves, loads = _with_rate("saves", save), _with_rate("loads", load)
    is_disk = save.evidence.path == "disk"
    if save.limit == load.limit:
        return _limit_sentence(f"{saves} and {loads}", save.limit, is_disk=is_disk)
    of_saves = _limit_sentence(saves, save.limit, is_disk=is_disk)
    of_loads = _limit_sentence(loads, load.limit, is_disk=is_disk)
    return f"{of_saves} {of_loads}"


def _with_rate(subject: str, finding: Finding) -> str:
    """Add the rate of the user's own case to a word, if it was measured."""
    rungs = finding.evidence.ladder
    return f"{subject} ({rate(rungs[-1].mb_s)} MB/s)" if rungs else subject


def _limit_sentence(subject: str, limit: str, *, is_disk: bool) -> str:
    if limit not in _LIMITS:
        return f"What limits {subject} is unclear."
    cause = _LIMITS[limit]
    if is_disk and limit == "per-connection":
        cause = "the speed of each request"
    return f"{subject[0].upper()}{subject[1:]} are limited by {cause}."


def _advice(diagnosis: Diagnosis) -> Iterator[Block]:
    """Yield the confirmed settings with their gains, or say why there are none."""
    gains: dict[str, dict[str, Finding]] = {}
    for phase, finding in diagnosis.findings.items():
        if finding.confirmed:
            gains.setdefault(flags_for(finding.settings, diagnosis.start), {})[phase] = finding
    for flags, findings in gains.items():
        claims = [
            f"{phase}s {times(each.gain)} as fast ({rate(each.mb_s)} MB/s)"
            for phase, each in findings.items()
        ]
        phase, first = next(iter(findings.items()))
        cost = ""
        if len(findings) == 1 and first.other_phase and first.other_phase < _WORTH_SAYING:
            other = "loads" if phase == "save" else "saves"
            cost = f", but {other} {times(first.other_phase)}"
        yield Line(f"These settings made {' and '.join(claims)} in fresh rounds{cost}:", "good")
        yield from (ShellLine(f"  {line}") for line in (flags, *first.in_framework))
    if not gains and diagnosis.settings_tried > 1:
        others = counted(diagnosis.settings_tried - 1, "other setting")
        yield Line(f"Keep your settings: of {others}, none proved faster.")
    elif not gains and diagnosis.is_search_whole:
        yield Line(
            "Keep your settings: no similar setting would change the requests that this case makes."
        )
    if not diagnosis.is_search_whole:
        yield Line("Some settings did not fit the time. A longer --time-limit may find more.")


def _evidence(finding: Finding) -> str:
    """Give the measurements that show a limit."""
    evidence = finding.evidence
    if finding.limit == "engine":
        text = f"plain files move {_ratio(evidence.engine_cost)} as fast on this storage."
        if _is_lost_in_the_strategy(evidence):
            text += " Most of that is lost in the strategy."
        return text
    scaling = (
        f"{evidence.more_connections:,} requests in flight give {_ratio(evidence.scaling)} the "
        f"throughput of {evidence.connections:,} requests"
    )
    if is_high(evidence.engine_cost):
        scaling += (
            f". Plain files move {_ratio(evidence.engine_cost)} as fast as your engine does here, "
            "but that is a fixed time, which weighs little at the checkpoint's full size"
        )
    if finding.limit != "client-cpu":
        return f"{scaling}."
    text = f"a rank keeps {evidence.rank_cpu:.0%} of a core busy; {scaling}"
    if is_high(evidence.client_cost):
        text += f", and a lighter client gives {_ratio(evidence.client_cost)}"
    return f"{text}."


def _is_lost_in_the_strategy(evidence: Evidence) -> bool:
    """Tell whether the strategy's rung slows the rate by a larger factor than the engine's."""
    rates = {rung.name: rung.mb_s for rung in evidence.ladder}
    if "strategy" not in rates:
        return False
    client = rates.get("client", 0)
    engine = rates.get("engine", client)
    return engine / rates["strategy"] > client / (engine or 1)


def _meaning(finding: Finding, subject: str) -> str:
    """Say what will help against a limit, or why it is unclear."""
    meanings = {
        "total-bandwidth": f"More connections will not help. {_cap(finding)}",
        "per-connection": "More connections will help, and so will more hosts.",
        "latency": "More requests in flight will help, and so will fewer and larger files.",
        "client-cpu": "Faster storage will help little, but more cores will.",
        "engine": "Faster storage will help little until the engine is faster.",
        "unclear": f"{subject} is unclear because {finding.doubt}. {_time_hint(finding)}".strip(),
    }
    meaning = meanings[finding.limit]
    if finding.evidence.path == "disk":
        meaning = meaning.replace("connections", "requests in flight")
    return meaning


def _time_hint(finding: Finding) -> str:
    """Suggest a longer time limit, if that could settle an unclear limit."""
    reason = finding.doubt or ""
    if any(words in reason for words in ("time ran", "time limit", "rounds")):
        return "A longer --time-limit may settle it."
    return ""


def _cap(finding: Finding) -> str:
    """Say what is known about a total cap."""
    text = _whose_cap(finding)
    if finding.evidence.request_bytes < SMALL_REQUEST_BYTES:
        text += " With files this small it may be a cap on requests."
    return text


def _whose_cap(finding: Finding) -> str:
    evidence = finding.evidence
    if evidence.path == "disk":
        return "The disk is the limit. Use a faster disk, or more disks."
    if not evidence.hosts_gain:
        return "The cap may be this host's link or the store's: only several hosts can tell."
    whose = {
        "host": "each host's link, and more hosts will help",
        "store": "the store's or a shared link's, and more hosts will not help",
        None: "not clearly the hosts' or the store's",
    }
    shown = f"{evidence.hosts} hosts get {_ratio(evidence.hosts_gain)} the throughput of one"
    return f"{shown}, so the cap is {whose[finding.cap]}."


def _ratio(ratio: Ratio | None) -> str:
    return times(ratio.value) if ratio else NONE
