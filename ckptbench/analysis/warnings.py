"""Every warning that a case can carry: when it applies, and its words."""

from collections.abc import Iterator

from ckptbench.analysis.bottleneck import limits
from ckptbench.analysis.schema import Case, CaseWarning, Straggler
from ckptbench.units import format_duration, format_size

VOLATILE = ("no-fsync", "not-durable")
"""The codes that say that no save was durable."""
NOISY_VARIATION = 0.25
# Below this, the scheduler alone makes more noise than that.
_NOISE_FLOOR_S = 0.005
_CACHED_SHARE = 0.01


def warnings_for(case: Case) -> list[CaseWarning]:
    checks = (_storage, _loads, _stall, _subset, _client, _noise)
    found = [CaseWarning(code=code, message=text) for each in checks for code, text in each(case)]
    return found + list(_stragglers(case))


def _stragglers(case: Case) -> Iterator[CaseWarning]:
    """One for the ranks that lag in the same phases, with its figures for the first of those."""
    lagging: dict[tuple[int, ...], list[Straggler]] = {}
    for straggler in case.stragglers:
        lagging.setdefault(tuple(straggler.ranks), []).append(straggler)
    for ranks, (first, *others) in lagging.items():
        who = f"The host {first.host}" if first.host else f"Rank {ranks[0]}"
        than = f"before step {first.since_step}" if first.since_step else "the others"
        also = "".join(
            f" Its {each.phase}s lag too, by {format_duration(each.cost_s)}." for each in others
        )
        message = (
            f"{who} {first.phase}s {first.score:.1f}× slower than {than}, which costs each "
            f"{first.phase} {format_duration(first.cost_s)}.{also}"
        )
        yield CaseWarning(code="straggler", message=message, ranks=list(ranks))


def _storage(case: Case) -> Iterator[tuple[str, str]]:
    if case.config.sandbox:
        yield (
            "sandbox",
            "This ran against a throw-away server on this machine, and measures no cloud. "
            "Give --target to measure a real store.",
        )
    if case.saves and not case.config.fsync:
        yield "no-fsync", "With --no-fsync a save ends in the page cache, and is not durable."
    elif case.saves and case.storage.durability == "none":
        yield "not-durable", f"{case.storage.filesystem} lives in memory: no save is durable."
    elif case.saves and case.storage.durability == "unknown":
        yield (
            "durability-unknown",
            f"{case.storage.filesystem} may confirm a write before it is durable, and ckptbench "
            "cannot check that.",
        )
    if case.config.inject:
        faults = " and ".join(map(str, case.config.inject))
        yield "injected", f"These are not the storage's figures: {faults} was injected."
    if case.config.backend == "fsspec":
        yield "uncounted-retries", "fsspec retries by itself, so any retry is hidden in a latency."
    if case.summary.retries:
        yield (
            "retries",
            f"Retried requests: {case.summary.retries:,}. Their time is in the saves and loads, "
            "and not in the request latencies.",
        )


def _loads(case: Case) -> Iterator[tuple[str, str]]:
    if not case.loads:
        return
    cached = max(sum(rank.cached_bytes for rank in load.ranks) for load in case.loads)
    if case.storage.cache == "uncontrolled":
        yield (
            "cached-read",
            f"The cache of {case.storage.filesystem} cannot be emptied and checked, so loads may "
            "come from memory.",
        )
    elif cached > _CACHED_SHARE * case.payload_bytes:
        yield "cached-read", f"{format_size(cached)} stayed in the page cache after eviction."
    if not case.drill and len({load.step for load in case.loads}) < len(case.loads):
        advice = " Raise --keep-last to load each once." if case.saves else ""
        yield (
            "reread",
            f"Some checkpoints were loaded again, which favours a server's cache.{advice}",
        )


def _stall(case: Case) -> Iterator[tuple[str, str]]:
    if not case.measured_saves:
        return
    if case.config.device == "cpu" and case.config.engine == "megatron":
        yield (
            "cpu-stall",
            "Megatron ran on stand-ins for its CUDA calls, so its stall tells nothing of a GPU's.",
        )
    elif case.config.device == "cpu":
        yield "cpu-stall", "The state was in host memory, so the stall is not a GPU's."
    if case.config.strategy != "sync" and case.config.compute == "idle":
        yield (
            "idle-compute",
            "The trainer slept, so this shows no contention with training; --compute train does.",
        )
    if case.config.strategy != "sync" and case.config.interval_s is None and not case.drill:
        shortest = format_duration(case.summary.min_interval_s or 0)
        yield (
            "best-case-stall",
            f"No save waited for the one before, so the stall is a best case. The storage "
            f"sustains a save every {shortest}; --interval tries your own.",
        )


def _subset(case: Case) -> Iterator[tuple[str, str]]:
    if world := case.config.world_size:
        yield (
            "subset",
            f"Only the first {case.config.ranks:,} of {world:,} ranks ran. The whole job would "
            "share the storage among all of them.",
        )


def _client(case: Case) -> Iterator[tuple[str, str]]:
    phases: dict[str, list[str]] = {}
    for phase, cause in limits(case):
        phases.setdefault(cause, []).append(f"{phase}s")
    for cause, names in phases.items():
        yield "client-bound", f"The client limited the {' and '.join(names)}: {cause}."


def _noise(case: Case) -> Iterator[tuple[str, str]]:
    noisy = [
        f"{name} took {format_duration(times.min)} to {format_duration(times.max)}"
        for name, times in (("saves", case.summary.save_s), ("loads", case.summary.load_s))
        if times and times.stdev > max(NOISY_VARIATION * times.mean, _NOISE_FLOOR_S)
    ]
    if noisy:
        yield "noisy", f"The {' and '.join(noisy)}. More --iterations steady the median."
