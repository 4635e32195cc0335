"""What was tested: the checkpoints, the ranks, the storage and the hosts."""

from collections.abc import Iterable, Iterator, Sequence

from ckptbench.analysis.caseruns import CaseRun
from ckptbench.analysis.schema import Case, Result
from ckptbench.report import phrases
from ckptbench.report.document import Line
from ckptbench.units import counted, format_size, listed

_MOST_NAMED = 4


def tested(runs: Sequence[CaseRun]) -> Iterator[Line]:
    """Say in one line what several cases measured."""
    cases = [run.case for run in runs if not run.fault]
    if not cases:
        return
    sizes = _range(map(format_size, sorted(case.payload_bytes for case in cases)))
    ranks = sorted(case.config.ranks for case in cases)
    who = _range(f"{count:,}" for count in ranks) + (" rank" if ranks[-1] == 1 else " ranks")
    devices = " and ".join(dict.fromkeys(case.config.device for case in cases))
    by_target: dict[str, list[Case]] = {}
    for case in cases:
        by_target.setdefault(case.config.target, []).append(case)
    places = {name: phrases.storage(*own) for name, own in by_target.items()}
    storage = [
        text if len(places) == 1 or text.startswith(f"{name} ") else f"{name} is {text}"
        for name, text in places.items()
    ]
    yield Line(
        f"Checkpoints of {sizes}, from {who} on {devices}. "
        f"Storage: {listed(storage, _MOST_NAMED, '; ')}.",
        "quiet",
    )


def hosts(results: Iterable[Result]) -> Iterator[Line]:
    """Describe the hosts, with those that are alike counted together."""
    alike: dict[str, set[str]] = {}
    for result in results:
        torch = result.environment.versions.get("torch")
        for host in result.environment.hosts:
            gpus = f"{len(host.gpus)} × {host.gpus[0].name}" if host.gpus else "no GPU"
            parts = [f"{host.cpus:g} cores ({host.cpu})", format_size(host.memory_bytes), gpus]
            text = ", ".join([*parts, f"torch {torch}"] if torch else parts)
            alike.setdefault(text, set()).add(host.name)
    described = [f"{counted(len(names), 'host')} with {text}" for text, names in alike.items()]
    if described:
        yield Line(f"Tested on {listed(described, _MOST_NAMED, '; ')}.", "quiet")


def _range(ordered: Iterable[str]) -> str:
    texts = list(ordered)
    return texts[0] if texts[0] == texts[-1] else f"{texts[0]} to {texts[-1]}"
