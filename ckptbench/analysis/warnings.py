"""Every warning that a case can carry, each declared once: when it applies, and its words."""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any, Literal

from ckptbench.analysis.figures.bottleneck import limits
from ckptbench.analysis.figures.endpoints import slow_endpoints
from ckptbench.analysis.figures.summary import throttled_s
from ckptbench.analysis.schema import Case, CaseWarning, Straggler
from ckptbench.specs.filesystems import ON_OWN_DISK, ignores_syncs
from ckptbench.units import counted, format_duration, format_rate, format_size, listed
from ckptbench.workloads.mlperf import is_mlperf_preset

NOISY_VARIATION = 0.25
# Below this, the scheduler alone makes more noise than that.
_MOST_BARRIER_SHARE, _LEAST_BARRIER_S = 0.01, 0.001
_NOISE_FLOOR_S = 0.005
_CACHED_SHARE, _LEAST_DELIVERED_SHARE = 0.01, 0.9
_MOST_SLOW_ENDPOINTS = 4

Messages = Iterator[str | tuple[str, list[int]]]
"""Each is a text, or a text with the ranks that it concerns."""


@dataclass(frozen=True)
class WarningKind:
    code: str
    severity: Literal["alarm", "caution", "hint"] = "caution"
    """An alarm stands above a report's first figure. A comparison leaves hints out."""
    flatters: bool = False
    """The storage looks better than it is, which a gate repeats even when it passes."""
    volatile: bool = False
    """No save was durable."""
    warm: bool = False
    """Loads may have come from the client's memory."""
    holds_for_trials: bool = True
    """Whether it means anything in the short trials of a diagnosis."""
    is_default: bool = False
    """It is true of a run with default options, so reports say it in the "Measured" line only."""
    doubt: str = ""
    """What advice says of such a case, after its name."""
    check: Callable[[Case], Messages] | None = None
    """Finds it in a case's figures. One that only the run itself can see has a `text` instead."""
    text: str = ""

    def found_in(self, case: Case) -> Iterator[CaseWarning]:
        if not self.check:
            return
        for message in self.check(case):
            text, ranks = (message, []) if isinstance(message, str) else message
            yield CaseWarning(code=self.code, message=text, ranks=ranks)


WARNINGS: dict[str, WarningKind] = {}


def warning_kind(code: str) -> WarningKind:
    """Look a code up. A later release's result may hold one of which nothing is known."""
    return WARNINGS.get(code) or WarningKind(code)


def warnings_for(case: Case) -> list[CaseWarning]:
    """Work a case's warnings out from its figures, and keep those that the run has added."""
    found = [warning for kind in WARNINGS.values() for warning in kind.found_in(case)]
    return found + [each for each in case.warnings if warning_kind(each.code).text]


def add_warning(case: Case, kind: WarningKind, detail: str) -> None:
    warning = CaseWarning(code=kind.code, message=kind.text.format(detail))
    if warning not in case.warnings:
        case.warnings.append(warning)


def _declare(code: str, **facts: Any) -> WarningKind:
    return WARNINGS.setdefault(code, WarningKind(code, **facts))


def _warning(code: str, **facts: Any) -> Callable[[Callable[[Case], Messages]], WarningKind]:
    return lambda check: _declare(code, check=check, **facts)


@_warning("sandbox", severity="alarm", is_default=True)
def _sandbox(case: Case) -> Messages:
    if case.config.sandbox:
        yield (
            "This ran against a temporary server on this machine, and measures no cloud. "
            "Give --target to measure a real store."
        )


_VOLATILE: dict[str, Any] = {"severity": "alarm", "flatters": True, "volatile": True}


@_warning("no-fsync", **_VOLATILE, doubt="did not wait for its saves to be durable")
def _no_fsync(case: Case) -> Messages:
    if case.saves and not case.config.fsync:
        yield "With --no-fsync a save ends in the page cache, and is not durable."


@_warning("not-durable", **_VOLATILE, doubt="saved to memory")
def _not_durable(case: Case) -> Messages:
    if case.saves and case.config.fsync and case.storage.durability == "none":
        storage = case.storage
        if ignores_syncs(storage.filesystem or "", storage.mount_options or ""):
            yield (
                "This overlay is mounted volatile, as the root of a throw-away container is, and "
                "ignores fsync: no save is durable. Give a mounted volume as --target."
            )
        else:
            yield f"This {storage.filesystem} lives in memory: no save is durable."


@_warning("durability-unknown")
def _durability_unknown(case: Case) -> Messages:
    if case.saves and case.config.fsync and case.storage.durability == "unknown":
        yield (
            f"{case.storage.filesystem} may confirm a write before it is durable, and ckptbench "
            "cannot check that."
        )


@_warning("engine-unsynced")
def _engine_unsynced(case: Case) -> Messages:
    unsynced_bytes = max((save.unsynced_bytes or 0 for save in case.measured_saves), default=0)
    is_durable = case.config.fsync and case.storage.durability != "none"
    if unsynced_bytes and is_durable and not case.config.sync_in_stall:
        yield (
            f"The engine finished with {format_size(unsynced_bytes)} still in memory, which a "
            "crash of the host would lose. ckptbench synced that, within the save's time. "
            "--sync-in-stall shows the stall of a job that adds an fsync of each file."
        )


@_warning("injected", severity="alarm")
def _injected(case: Case) -> Messages:
    if case.config.inject:
        faults = " and ".join(map(str, case.config.inject))
        yield f"These are not the storage's figures: {faults} was injected."


@_warning("uncounted-retries", holds_for_trials=False)
def _uncounted_retries(case: Case) -> Messages:
    if (client := case.config.client_spec).hides:
        yield (
            f"{client.name} sends and retries {client.hides} by itself. Each such transfer counts "
            "as one request, and its retries are hidden in that latency."
        )
    elif client.retries_itself:
        yield f"{client.name} retries by itself, so any retry is hidden in a latency."


@_warning("slow-endpoint")
def _slow_endpoint(case: Case) -> Messages:
    for rate, times in islice(slow_endpoints(case), _MOST_SLOW_ENDPOINTS):
        yield (
            f"The endpoint {rate.endpoint} is slow: in the {rate.phase}s its requests took "
            f"{times:.1f}× as long as the others', and it carried {rate.share:.0%} of the bytes."
        )


@_warning("retries")
def _retries(case: Case) -> Messages:
    if case.summary.retries:
        yield (
            f"Retried requests: {case.summary.retries:,}. Their time is in the saves and loads, "
            "and not in the request latencies."
        )


@_warning("throttled", doubt="was throttled, and may get faster as its bucket scales up")
def _throttled(case: Case) -> Messages:
    total_s = sum(save.durable_s for save in case.measured_saves)
    total_s += sum(load.load_s for load in case.verified_loads)
    if measured_s := min(case.summary.throttled_s, total_s):
        yield (
            f"The store said that it was too busy during {format_duration(measured_s)} of the "
            f"{format_duration(total_s)} of saves and loads, and the figures include that. A fresh "
            "bucket takes minutes to scale up; run again to see whether it has."
        )
    elif warmup_s := throttled_s(case.saves):
        yield (
            f"The store said that it was too busy for {format_duration(warmup_s)} of the warm-up, "
            "which the figures leave out. A job's first saves may meet the same."
        )


@_warning("outage", flatters=True, doubt="met an outage of the store, which slowed it")
def _outage(case: Case) -> Messages:
    if case.outages:
        longest = max(case.outages, key=lambda outage: outage.duration_s)
        yield (
            f"The store had {counted(len(case.outages), 'outage')}. The longest lasted "
            f"{format_duration(longest.duration_s)}, from {longest.started_at:%H:%M:%S} UTC. A "
            "save or load that met one includes the wait. To fail a build for outages, set a "
            "budget on `outage_s`."
        )


@_warning("adapted", severity="hint")
def _adapted(case: Case) -> Messages:
    if case.storage.adaptations:
        changes = "; ".join(case.storage.adaptations)
        place = f"{case.storage.filesystem} mount" if case.storage.filesystem else "store"
        yield f"To suit this {place}: {changes}."


@_warning("cached-read", flatters=True, warm=True, doubt="may have loaded from memory")
def _cached_read(case: Case) -> Messages:
    if not case.loads:
        return
    cached = max(sum(rank.cached_bytes for rank in load.ranks) for load in case.loads)
    if case.storage.cache == "uncontrolled":
        yield (
            f"The cache of {case.storage.filesystem} cannot be emptied and checked, so loads may "
            "come from memory."
        )
    elif cached > _CACHED_SHARE * case.payload_bytes:
        yield f"{format_size(cached)} stayed in the page cache after eviction."
    elif case.is_of_users_files:
        known = [load.delivered_bytes for load in case.loads if load.delivered_bytes is not None]
        if not known and case.storage.cache == "unchecked":
            yield (
                "The files are another user's, so the kernel does not tell whether they left the "
                "page cache. If a process here has them mapped, they were loaded from memory."
            )
        elif known and min(known) < _LEAST_DELIVERED_SHARE * case.payload_bytes:
            yield (
                f"Only {format_size(min(known))} came from the storage. The rest stayed in memory, "
                "as a file does that another process has mapped, or is compressed or sparse."
            )


@_warning("unverified", flatters=True)
def _unverified(case: Case) -> Messages:
    if case.loads and not case.config.has_loads:
        yield f"Only some checkpoints were read back. Not verified: {listed(case.unread_steps)}."
    elif case.saves and not case.config.has_loads:
        yield (
            "Nothing was read back, so no byte is verified. For kept checkpoints, "
            "`ckptbench restore LOCATION --all-steps` does that."
        )


@_warning(
    "throughput-drop",
    holds_for_trials=False,
    flatters=True,
    doubt="slowed down for good, so its later throughput is used",
)
def _throughput_drop(case: Case) -> Messages:
    if drop := case.summary.drop:
        when = f" ({drop.at:%H:%M:%S} UTC)" if drop.at else ""
        yield (
            f"The {drop.phase}s fell from {format_rate(drop.before_mb_s)} to "
            f"{format_rate(drop.after_mb_s)} MB/s at step {drop.from_step:,}{when}, after "
            f"{format_duration(drop.after_s)} and {format_size(drop.after_bytes)}, and stayed "
            "there. A full cache or exhausted burst credits can cause that; plan with the later "
            "throughput."
        )


@_warning("streamed", severity="hint", doubt="was streamed, so a background save may cost less")
def _streamed(case: Case) -> Messages:
    shares = {"making": case.summary.make_share, "checking": case.summary.check_share}
    if parts := [f"{name} it took {s:.0%}" for name, s in shares.items() if s is not None]:
        yield f"The data was streamed: {' and '.join(parts)} of the cores' time."


@_warning("reread")
def _reread(case: Case) -> Messages:
    if case.is_of_users_files and case.storage.filesystem in ON_OWN_DISK:
        return
    if not case.drill and len({load.step for load in case.loads}) < len(case.loads):
        advice = " Raise --keep-last to load each once." if case.saves else ""
        yield f"Some checkpoints were loaded again, which favours a server's cache.{advice}"


@_warning(
    "cpu-stall",
    is_default=True,
    holds_for_trials=False,
    doubt="ran on CPUs, which leaves out the time to copy the state from the GPUs",
)
def _cpu_stall(case: Case) -> Messages:
    if not case.measured_saves or case.config.device != "cpu" or case.config.stream:
        return
    if case.config.engine_spec.fakes_cuda_on_cpu:
        yield (
            f"{case.config.engine.title()} ran on stand-ins for its CUDA calls, so its stall tells "
            "nothing of a GPU's."
        )
    else:
        yield "The state was in host memory, so the stall is not a GPU's."


def _saves_in_background(case: Case) -> bool:
    return bool(case.measured_saves) and not case.config.strategy_spec.blocks


@_warning("shared-gpu", doubt="had several ranks on a GPU, which lengthens the stall")
def _shared_gpu(case: Case) -> Messages:
    sharing = Counter(rank.gpu_uuid for rank in case.ranks if rank.gpu_uuid)
    if _saves_in_background(case) and (most := max(sharing.values(), default=1)) > 1:
        yield (
            f"{most:,} ranks shared one GPU and its link to the host, so the stall is up to "
            f"{most:,}× that of a job with a GPU for each rank."
        )


@_warning(
    "idle-compute",
    is_default=True,
    doubt="was measured with no training beside it, so any slowdown of training is left out",
)
def _idle_compute(case: Case) -> Messages:
    if _saves_in_background(case) and case.config.compute == "idle":
        yield "Nothing trained during the saves. --compute train measures how they slow training."


@_warning("best-case-stall", is_default=True, holds_for_trials=False, severity="hint")
def _best_case_stall(case: Case) -> Messages:
    if _saves_in_background(case) and case.config.interval_s is None and not case.drill:
        yield (
            "No save waited for the one before, so the stall is a best case. It grows if your job "
            "saves again before the last save is durable; --interval tries your own pace."
        )


@_warning("subset")
def _subset(case: Case) -> Messages:
    if case.config.is_subset and (world := case.config.world_size):
        yield (
            f"Only the first {case.config.ranks:,} of {world:,} ranks ran. The whole job would "
            "share the storage among all of them."
        )


@_warning("unofficial", is_default=True)
def _unofficial(case: Case) -> Messages:
    if is_mlperf_preset(case.config.workload):
        yield "This is no official MLPerf submission, and its figures do not compare with those."


@_warning("client-bound", holds_for_trials=False, doubt="was limited by the client's CPU")
def _client_bound(case: Case) -> Messages:
    phases: dict[str, list[str]] = {}
    for phase, cause in limits(case):
        phases.setdefault(cause, []).append(f"{phase}s")
    for cause, names in phases.items():
        yield f"The client limited the {' and '.join(names)}: {cause}."


@_warning("noisy", holds_for_trials=False)
def _noisy(case: Case) -> Messages:
    noisy = [
        f"{name} took {format_duration(times.min)} to {format_duration(times.max)}"
        for name, times in (("saves", case.summary.save_s), ("loads", case.summary.load_s))
        if times and times.stdev > max(NOISY_VARIATION * times.mean, _NOISE_FLOOR_S)
    ]
    if noisy and not case.summary.drop:
        more = "--steps" if case.drill else "--iterations"
        yield f"The {' and '.join(noisy)}. More {more} would make the median steadier."


@_warning("slow-barrier", holds_for_trials=False)
def _slow_barrier(case: Case) -> Messages:
    barrier_s = max((rank.barrier_s or 0.0 for rank in case.ranks), default=0.0)
    saves = case.summary.save_s
    if saves and barrier_s > max(_MOST_BARRIER_SHARE * saves.median, _LEAST_BARRIER_S):
        yield (
            f"A barrier of the {len(case.ranks):,} ranks takes {format_duration(barrier_s)} by "
            f"itself, which is {barrier_s / saves.median:.0%} of a save. Each save and load "
            "includes about two. A larger checkpoint makes that share smaller."
        )


@_warning("straggler")
def _straggler(case: Case) -> Messages:
    """Ranks that lag in the same phases share a warning, with the figures of the first phase."""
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
        yield message, list(ranks)


NARROW_STRIPES = _declare(
    "narrow-stripes",
    doubt="used only a few of Lustre's storage targets",
    text="Lustre's striping {}. `lfs setstripe -c -1` on the target's folder uses all of them.",
)
ONE_FILE = _declare(
    "one-file",
    doubt="wrote few files, on a file system that is much faster with several",
    text="This is not the storage's ceiling: in a short trial, {}. `--workload mb` writes many.",
)
GPU_UNUSABLE = _declare(
    "gpu-unusable", severity="alarm", text="This ran on the CPU, as no GPU could be used: {}."
)
SHARED_TARGET = _declare(
    "shared-target", text="Another run used this target meanwhile, and slows it: {}."
)
LEFT_BEHIND = _declare("left-behind", text="Some data may be left in {}")
DELETES_KEPT = _declare(
    "deletes-kept", severity="hint", text="The bucket keeps deleted data and bills for it, as {}."
)
PARTLY_RECORDED = _declare(
    "partly-recorded", severity="alarm", flatters=True, text="The recording is incomplete: {}."
)
# A recording's findings, which `commands/record/findings.py` looks for and words.
FINDINGS_OF_JOBS = {
    "not-durable": "safety",
    "upload-failed": "safety",
    "deleted-too-early": "safety",
    "incomplete-checkpoint": "safety",
    "engine-unsynced": "safety",
    "upload-unseen": "safety",
    "near-timeout": "safety",
    "memory-grows": "safety",
    "waits-for-previous": "time",
    "slow-resume": "time",
    "saves-slow-down": "time",
    "one-writer": "time",
    "frozen-saved": "bytes",
    "oversized": "bytes",
    "written-twice": "bytes",
}
"""What a recording can find, and what each finding concerns. The most urgent comes first."""
for _code in [code for code in FINDINGS_OF_JOBS if code not in WARNINGS]:
    _declare(_code)
