"""A trace in the Trace Event format, which Perfetto opens: a process for each rank."""

import json
from collections.abc import Iterator, Sequence

from ckptbench.analysis.caseruns import case_runs, distinct_names
from ckptbench.analysis.schema import Case, RankSample, Result
from ckptbench.report.timeline import phases, steps

TraceEvent = dict[str, object]

_TRAINER, _WRITER, _FIRST_REQUESTS = 0, 1, 2
_STEPS = _FIRST_REQUESTS  # A recording has steps, and no requests.


def to_perfetto(results: Sequence[Result]) -> str:
    """Write a trace. Every case starts at zero, and each rank's times are on its own clock."""
    runs, first = case_runs(results), 1
    events: list[TraceEvent] = []
    for name, run in zip(distinct_names(runs), runs, strict=True):
        events += _events(name, run.case, first)
        first += run.case.config.ranks
    return json.dumps({"displayTimeUnit": "ms", "traceEvents": events}) + "\n"


def _events(name: str, case: Case, first: int) -> Iterator[TraceEvent]:
    threads: dict[tuple[int, int], str] = {}
    for phase in phases(case):
        track = first + phase.rank, _TRAINER if phase.in_trainer else _WRITER
        threads[track] = "trainer" if phase.in_trainer else "writer"
        yield _slice(phase.kind, track, phase.start_s, phase.duration_s, {"step": phase.step})
    for step in steps(case):
        threads[first, _STEPS] = "steps"
        yield _slice(step.kind, (first, _STEPS), step.start_s, step.duration_s, {"step": step.step})
    parts: list[RankSample] = [part for save in case.saves for part in save.ranks]
    for part in (*parts, *(part for load in case.loads for part in load.ranks)):
        for span in part.trace:
            track = first + part.rank, _FIRST_REQUESTS + span.thread
            threads[track] = f"requests {span.thread}"
            yield _slice(span.op, track, span.start_s, span.duration_s, {"bytes": span.size_bytes})
    for pid in sorted({pid for pid, _ in threads}):
        yield _naming("process", pid, 0, f"{name} rank {pid - first}")
    for (pid, tid), thread in threads.items():
        yield _naming("thread", pid, tid, thread)


def _slice(
    name: str, track: tuple[int, int], start_s: float, duration_s: float, facts: dict[str, int]
) -> TraceEvent:
    times = {"ts": round(start_s * 1e6, 3), "dur": round(duration_s * 1e6, 3)}
    return {"name": name, "ph": "X", "pid": track[0], "tid": track[1], **times, "args": facts}


def _naming(kind: str, pid: int, tid: int, name: str) -> TraceEvent:
    return {"name": f"{kind}_name", "ph": "M", "pid": pid, "tid": tid, "args": {"name": name}}
