"""A diagnosis: the limit and what to change in a few sentences, and then the evidence."""

from collections.abc import Iterator

from ckptbench.analysis.caseruns import case_runs
from ckptbench.analysis.caveats import caveat_line, caveats
from ckptbench.analysis.schema import Diagnosis, Evidence, Finding, Ratio, Result
from ckptbench.commands.diagnose.configfile import flags_for
from ckptbench.commands.diagnose.limits import SMALL_REQUEST_BYTES, is_high
from ckptbench.report.document import Block, Command, Heading, Line, Table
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
_WORTH_SAYING = 0.9


def page(result: Result, diagnosis: Diagnosis) -> Iterator[Block]:
    yield from opening(result, diagnosis)
    yield from ladder(diagnosis)
    yield from curve(diagnosis)


def opening(result: Result, diagnosis: Diagnosis) -> Iterator[Block]:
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
    yield from (Line(note, "wary") for note in diagnosis.notes)
    doubts = [text for text in caveats(case_runs([result])[-1:]) if "model's size" not in text]
    if 0 < diagnosis.ladder_bytes < diagnosis.full_bytes:
        sizes = map(format_size, (diagnosis.ladder_bytes, diagnosis.full_bytes))
        doubts.insert(0, "with about {} of the checkpoint's {}".format(*sizes))
    if doubts:
        yield Line(caveat_line(doubts), "wary")


def ladder(diagnosis: Diagnosis) -> Iterator[Block]:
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
    yield Line(f"The layers overlap, so they do not add up. Of your save: {shares}.", "quiet")


def curve(diagnosis: Diagnosis) -> Iterator[Block]:
    saves, loads = (each.evidence for each in diagnosis.findings.values())
    rows = [
        (
            f"{save.connections:,}{' (yours)' * (save.connections == saves.connections)}",
            rate(save.mb_s),
            rate(load.mb_s),
        )
        for save, load in zip(saves.curve, loads.curve, strict=False)
    ]
    if rows:
        yield Table(("requests in flight, a rank", "save MB/s", "load MB/s"), rows)
    effort = f"{counted(diagnosis.trials, 'trial')}, within {duration(diagnosis.time_limit_s)}"
    yield Line(f"From {effort}. Every load was verified.", "quiet")


def _headline(save: Finding, load: Finding) -> str:
    rates = [
        f" ({rate(each.evidence.ladder[-1].mb_s)} MB/s)" if each.evidence.ladder else ""
        for each in (save, load)
    ]
    limits = _LIMITS
    if save.evidence.path == "disk":
        limits = _LIMITS | {"per-connection": "the speed of each request"}
    if save.limit == load.limit:
        both = f"aves{rates[0]} and loads{rates[1]}"
        known = save.limit in _LIMITS
        return (
            f"S{both} are limited by {limits[save.limit]}."
            if known
            else f"What limits s{both} is unclear."
        )
    return " ".join(
        f"{name}{speed} are limited by {limits[each.limit]}."
        if each.limit in _LIMITS
        else f"What limits {name.lower()}{speed} is unclear."
        for name, speed, each in zip(("Saves", "Loads"), rates, (save, load), strict=True)
    )


def _advice(diagnosis: Diagnosis) -> Iterator[Block]:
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
            cost = f", but {'load' if phase == 'save' else 'save'}s {times(first.other_phase)}"
        yield Line(f"These settings made {' and '.join(claims)} in fresh rounds{cost}:", "good")
        yield from (Command(f"  {line}") for line in (flags, *first.in_framework))
    if not gains and diagnosis.settings_tried > 1:
        others = counted(diagnosis.settings_tried - 1, "other setting")
        yield Line(f"Keep your settings: of {others}, none proved faster.")
    elif not gains and diagnosis.is_search_whole:
        yield Line("Keep your settings: no nearby one changes the requests that this case makes.")
    if not diagnosis.is_search_whole:
        yield Line("Some settings did not fit the time. A longer --time-limit may find more.")


def _evidence(finding: Finding) -> str:
    seen = finding.evidence
    if finding.limit == "engine":
        rungs = {rung.name: rung.mb_s for rung in seen.ladder}
        engine, strategy = rungs.get("engine", rungs.get("client", 0)), rungs.get("strategy")
        is_strategys = strategy and engine / strategy > rungs.get("client", 0) / (engine or 1)
        lost = " Most of that is lost in the strategy." * bool(is_strategys)
        return f"plain files move {_ratio(seen.engine_cost)} as fast on this storage.{lost}"
    scaling = (
        f"{seen.more_connections:,} requests in flight give {_ratio(seen.scaling)} the rate of "
        f"{seen.connections:,}"
    )
    if is_high(seen.engine_cost):
        scaling += (
            f". Plain files move {_ratio(seen.engine_cost)} as fast as your engine does here, but "
            "that is a fixed time, which weighs little at the checkpoint's full size"
        )
    if finding.limit != "client-cpu":
        return f"{scaling}."
    lighter = f", and a lighter client gives {_ratio(seen.client_cost)}" * is_high(seen.client_cost)
    return f"a rank keeps {seen.rank_cpu:.0%} of a core busy; {scaling}{lighter}."


def _meaning(finding: Finding, subject: str) -> str:
    meanings = {
        "total-bandwidth": f"More connections will not help. {_cap(finding)}",
        "per-connection": "More connections will help, and so will more hosts.",
        "latency": "More requests in flight will help, and so will fewer and larger files.",
        "client-cpu": "Faster storage will help little, but more cores will.",
        "engine": "Faster storage will help little until the engine is faster.",
        "unclear": f"{subject} is unclear because {finding.doubt}. {_again(finding)}".strip(),
    }
    meaning = meanings[finding.limit]
    if finding.evidence.path == "disk":
        meaning = meaning.replace("connections", "requests in flight")
    return meaning


def _again(finding: Finding) -> str:
    is_times = any(word in (finding.doubt or "") for word in ("time ran", "time limit", "rounds"))
    return "A longer --time-limit may tell." * is_times


def _cap(finding: Finding) -> str:
    seen: Evidence = finding.evidence
    small = " With files this small it may be a cap on requests." * (
        seen.request_bytes < SMALL_REQUEST_BYTES
    )
    if seen.path == "disk":
        return f"The cap is the disk's, so a faster disk will help, or several.{small}"
    if not seen.hosts_gain:
        return (
            f"The cap may be this host's link or the store's: only several hosts can tell.{small}"
        )
    whose = {
        "host": "each host's link, and more hosts will help",
        "store": "the store's or a shared link's, and more hosts will not help",
        None: "not clearly the hosts' or the store's",
    }
    shown = f"{seen.hosts} hosts get {_ratio(seen.hosts_gain)} the rate of one"
    return f"{shown}, so the cap is {whose[finding.cap]}.{small}"


def _ratio(ratio: Ratio | None) -> str:
    return times(ratio.value) if ratio else NONE
