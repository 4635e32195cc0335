"""Advice: the answer, the ranked cases, and the assumptions behind them."""

from collections.abc import Callable, Iterator

from ckptbench.analysis.advice import GPU_HOURS_PER_FAILURE, Advice, Choice
from ckptbench.analysis.warnings import WARNINGS, warning_kind
from ckptbench.report.document import Block, Heading, Line, Table
from ckptbench.report.figures import duration
from ckptbench.units import counted, format_rate, format_size


def page(advice: Advice) -> Iterator[Block]:
    yield Heading(_answer(advice))
    for name, cause in advice.left_out.items():
        yield Line(f"Left out: {name}: {cause}", "wary")
    rows = [
        (
            choice.name + (" (ceiling)" if choice.ceiling else ""),
            _interval(choice),
            _goodput(choice),
            _span(
                format_rate, choice.best.lost_gpu_hours_per_day, choice.worst.lost_gpu_hours_per_day
            ),
        )
        for choice in advice.choices
    ]
    yield Table(("case", "interval", "goodput", "GPU-h/day"), rows)
    costs = [
        (
            choice.name,
            _span(duration, choice.best.cost_s, choice.worst.cost_s),
            _span(duration, choice.best.save_s, choice.worst.save_s),
            _span(duration, choice.best.load_s, choice.worst.load_s),
        )
        for choice in advice.choices
    ]
    yield Table(("one checkpoint", "training lost", "save", "load"), costs)
    yield Heading("Assumptions")
    yield from map(Line, _assumptions(advice))
    for kind in (kind for kind in WARNINGS.values() if kind.doubt):
        if names := [choice.name for choice in advice.choices if kind.code in choice.warnings]:
            who = "Each case" if len(names) == len(advice.choices) else ", ".join(names)
            yield Line(f"{who} {kind.doubt}.", "wary")


def _answer(advice: Advice) -> str:
    first = advice.choices[0]
    plan = f"save every {_interval(first)}, for a goodput of {_goodput(first)}"
    if advice.winner or len(advice.choices) == 1:
        volatile = any(warning_kind(code).volatile for code in first.warnings)
        caveat = " But its saves are not durable." if volatile else ""
        return f"{first.name}{' is the best' if advice.winner else ''}: {plan}.{caveat}"
    if len({choice.checkpoint_size_bytes for choice in advice.choices}) > 1:
        return "No winner: the cases' checkpoints differ in size. --checkpoint-size sets one."
    if any(choice.best != choice.worst for choice in advice.choices):
        return "No winner: the bounds overlap. Results from more hosts narrow them."
    return "No winner: the leading cases are within noise of each other."


def _assumptions(advice: Advice) -> Iterator[str]:
    gpu_hours = advice.mtbf_s * advice.gpus / 3600
    source = ", MLCommons' figure" if round(gpu_hours) == GPU_HOURS_PER_FAILURE else ""
    yield (
        f"{counted(advice.gpus, 'GPU')} fail once in {duration(advice.mtbf_s)}: once in "
        f"{gpu_hours:,.0f} GPU-hours{source} (--mtbf)."
    )
    yield f"A restart takes {duration(advice.restart_time_s)}, and then the load (--restart-time)."
    sizes = [choice.checkpoint_size_bytes for choice in advice.choices]
    yield f"A checkpoint is {_span(format_size, min(sizes), max(sizes))} (--checkpoint-size)."
    yield "The interval is Young's, and never shorter than a save."
    yield "GPU-h/day is the GPU time that checkpoints and failures cost together."
    if scaled := [choice for choice in advice.choices if advice.gpus not in choice.measured_ranks]:
        ranks = counted(max(max(choice.measured_ranks) for choice in scaled), "rank")
        hosts = counted(max(max(choice.measured_hosts) for choice in scaled), "host")
        yield (
            f"At most {ranks} on {hosts} were measured. A range spans two bounds: the rate grows "
            "with hosts, or the total rate is already the store's limit."
        )
    if any(choice.ceiling for choice in advice.choices):
        yield "The native engine is the storage's ceiling: a framework gets that much at most."


def _interval(choice: Choice) -> str:
    return _span(duration, *sorted((choice.best.interval_s, choice.worst.interval_s)))


def _goodput(choice: Choice) -> str:
    return _span(lambda share: f"{share:.1%}", choice.worst.goodput, choice.best.goodput)


def _span(shown: Callable[[float], str], low: float, high: float) -> str:
    start, end = shown(low), shown(high)
    unit = end.lstrip("0123456789.,")
    bare = start.removesuffix(unit) if start.lstrip("0123456789.,") == unit else start
    return end if start == end else f"{bare}-{end}"
