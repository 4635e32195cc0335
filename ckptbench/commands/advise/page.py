"""Advice: the recommendation, a row for each store or choice, and what they rest on."""

from collections.abc import Callable, Iterator, Sequence

from ckptbench.analysis.caveats import caveat_line
from ckptbench.analysis.warnings import WARNINGS, warning_kind
from ckptbench.commands.advise.advice import LEAST_GOODPUT, Advice, Choice
from ckptbench.commands.advise.cluster import GPU_HOURS_PER_FAILURE, Forecast
from ckptbench.report.conclusions import nouns_of
from ckptbench.report.document import Block, Heading, Line, ShellLine, Table
from ckptbench.report.figures import duration
from ckptbench.units import MB, counted, format_rate, format_size, format_speed, listed

_CONTAINED_IN_CAVEATS = ("sandbox", "cpu-stall")


def page(advice: Advice) -> Iterator[Block]:
    yield Heading(recommendation(advice))
    yield from qualifications(advice)
    labels = [f"{each.label} (ceiling)" if each.ceiling else each.label for each in advice.choices]
    times, outcome = table(advice, advice.choices, labels), slice(4, None)
    yield Table(("case", *times.headers[outcome]), [(r[0], *r[outcome]) for r in times.rows])
    yield Table(("one checkpoint", *times.headers[1:4]), [row[:4] for row in times.rows])
    yield Heading("Measured")
    yield from map(Line, measured(advice.choices))
    yield Heading("Projected and assumed")
    yield from map(Line, assumed(advice))


def recommendation(advice: Advice) -> str:
    first, even = advice.choices[0], advice.break_even
    if all(choice.best.goodput < LEAST_GOODPUT for choice in advice.choices):
        return (
            f"No winner: with a failure every {duration(advice.mtbf_s)} (--mtbf), the job keeps "
            f"under {LEAST_GOODPUT:.0%} of its training, whichever case it takes."
        )
    if advice.confounded:
        return (
            f"No winner: the cases differ in several settings at once "
            f"({nouns_of(advice.confounded)}). Measure the stores with the same settings."
        )
    if advice.winner or len(advice.choices) == 1:
        has_rival = any(each.store != first.store for each in advice.choices)
        plan = f"save every {_span(duration, first, 'interval_s')}"
        plan += f", for a goodput of {_span(_percent, first, 'goodput')}"
        who = f"Choose {first.store} ({first.method})" if has_rival else first.label
        if advice.winner and not has_rival:
            who += " is the best"
        return f"{who}: {plan}.{_saving(advice) if has_rival else ''}{_volatile(first)}"
    if even:
        own = next(each for each in advice.choices if each.store == even.store)
        lead = "leads as measured, and wins" if own is first else "wins"
        otherwise = "" if own is first else f" Otherwise choose {first.store}."
        return (
            f"{even.store} {lead} if it sustains {format_speed(even.mb_s * MB)} for "
            f"{counted(advice.gpus, 'GPU')}.{otherwise}{_volatile(own)}"
        )
    if len({choice.checkpoint_size_bytes for choice in advice.choices}) > 1:
        return "No winner: the cases' checkpoints differ in size. --checkpoint-size sets one."
    stores = list(dict.fromkeys(each.store for each in advice.choices))
    leading = stores[:2] if len(stores) > 1 else [each.label for each in advice.choices[:2]]
    return f"No winner: {' and '.join(leading)} are too close to tell apart."


def qualifications(advice: Advice) -> Iterator[Block]:
    """Yield what belongs right under the recommendation."""
    if advice.caveats:
        yield Line(caveat_line(advice.caveats), "wary")
    if even := advice.break_even:
        yield Line(
            f"Give its vendor's figure as --store-limit, or settle it on {even.hosts:,} hosts:"
        )
        yield ShellLine(even.command)
    for name, cause in advice.left_out.items():
        yield Line(f"Left out: {name}: {cause}", "wary")


def best_of_each_store(advice: Advice) -> list[Choice]:
    best: dict[str, Choice] = {}
    for choice in advice.choices:
        best.setdefault(choice.store, choice)
    return list(best.values())


def table(advice: Advice, choices: Sequence[Choice], labels: Sequence[str]) -> Table:
    loss = "cost_per_month" if advice.gpu_price else "lost_gpu_hours_per_day"
    columns: dict[str, tuple[Callable[[float], str], str]] = {
        "stall": (duration, "cost_s"),
        "to durable": (duration, "save_s"),
        "to restore": (duration, "load_s"),
        "interval": (duration, "interval_s"),
        "goodput": (_percent, "goodput"),
        loss_name(advice): (money if advice.gpu_price else format_rate, loss),
    }
    rows = [
        (label, *(_span(shown, choice, field) for shown, field in columns.values()))
        for label, choice in zip(labels, choices, strict=True)
    ]
    return Table(("store", *columns), rows)


def loss_name(advice: Advice) -> str:
    return "cost a month" if advice.gpu_price else "GPU-hours lost a day"


def loss_of(forecast: Forecast) -> float:
    return forecast.cost_per_month or forecast.lost_gpu_hours_per_day


def money(amount: float) -> str:
    """Three digits are all that a forecast has."""
    return f"{float(f'{amount:.3g}'):,.0f}" if amount >= 10 else f"{amount:.2f}"


def measured(choices: Sequence[Choice]) -> Iterator[str]:
    for each in choices:
        ranks, hosts = max(each.measured_ranks), max(each.measured_hosts)
        where = f"{counted(ranks, 'rank')} on {counted(hosts, 'host')}"
        yield (
            f"{each.label}: saves at {format_rate(each.measured_save_mb_s)} MB/s and loads at "
            f"{format_rate(each.measured_load_mb_s)} MB/s, with "
            f"{format_size(each.measured_payload_bytes)} from {where}."
        )


def assumed(advice: Advice) -> Iterator[str]:
    choices = advice.choices
    sizes = sorted({choice.checkpoint_size_bytes for choice in choices})
    yield f"A checkpoint is {listed([*map(format_size, sizes)])} (--checkpoint-size)."
    each_host = " or ".join(map(str, sorted({choice.gpus_per_host for choice in choices})))
    source = "" if advice.gpus_per_host else ", as the test had ranks"
    yield (
        f"Each host has {each_host} of the {counted(advice.gpus, 'GPU')}{source} "
        "(--gpus-per-host), and moves at most what a host of the test did."
    )
    quotes = {c.store: format_speed(c.store_limit_mb_s * MB) for c in choices if c.store_limit_mb_s}
    if quotes:
        limits = ", ".join(f"{store} {rate}" for store, rate in quotes.items())
        yield f"These limits are quoted, and were not measured: {limits} (--store-limit)."
    if any(choice.best != choice.worst for choice in choices):
        yield (
            "A range spans two bounds: the rate grows with every host, or the measured rate is "
            "already the store's limit."
        )
    gpu_hours = advice.mtbf_s * advice.gpus / 3600
    source = ", MLCommons' figure" if round(gpu_hours) == GPU_HOURS_PER_FAILURE else ""
    yield (
        f"The job fails once in {duration(advice.mtbf_s)}, which is once in "
        f"{format_rate(gpu_hours)} GPU-hours{source} (--mtbf). A restart takes "
        f"{duration(advice.restart_time_s)} before its load (--restart-time)."
    )
    price = f", at {advice.gpu_price:g} an hour (--gpu-price)" if advice.gpu_price else ""
    yield (
        f"The {'cost' if price else 'loss'} is the GPU time that checkpoints and failures take "
        f"together{price}. The storage's own price is not in it."
    )
    if any(choice.ceiling for choice in choices):
        yield "The native engine is the storage's ceiling: a framework gets that much at most."
    for kind in WARNINGS.values():
        names = [choice.label for choice in choices if kind.code in choice.warnings]
        if kind.doubt and names and kind.code not in _CONTAINED_IN_CAVEATS:
            who = "Each case" if len(names) == len(choices) else listed(names, 3, "; ")
            yield f"{who} {kind.doubt}."


def _saving(advice: Advice) -> str:
    first, second, *_ = best_of_each_store(advice)
    least = loss_of(second.best) - loss_of(first.worst)
    exact = first.best == first.worst and second.best == second.worst
    amount = (
        f"GPU time worth {money(least)} a month"
        if advice.gpu_price
        else f"{format_rate(least)} GPU-hours a day"
    )
    return f" Beside {second.store}, that saves {amount}{'' if exact else ' or more'}."


def _volatile(choice: Choice) -> str:
    volatile = any(warning_kind(code).volatile for code in choice.warnings)
    return " But its saves are not durable." if volatile else ""


def _percent(share: float) -> str:
    return f"{share:.1%}"


def _span(shown: Callable[[float], str], choice: Choice, field: str) -> str:
    start, end = map(shown, sorted(getattr(each, field) for each in (choice.best, choice.worst)))
    unit = end.lstrip("0123456789.,")
    bare = start.removesuffix(unit) if start.lstrip("0123456789.,") == unit else start
    return end if start == end else f"{bare} to {end}"
