"""Advice: the recommendation, a row for each store or choice, and what they rest on."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from ckptbench.analysis.caveats import caveat_line
from ckptbench.analysis.warnings import warning_kind
from ckptbench.commands.advise import assumptions
from ckptbench.commands.advise.advice import LEAST_GOODPUT, Advice, Choice
from ckptbench.commands.advise.assumptions import money
from ckptbench.commands.advise.today import Today
from ckptbench.report.conclusions import nouns_of
from ckptbench.report.document import Block, Heading, Line, ShellLine, Table
from ckptbench.report.figures import NONE, duration
from ckptbench.specs.engines import engine_title
from ckptbench.units import MB, counted, format_rate, format_size, format_speed, listed


class Column(NamedTuple):
    header: str
    show: Callable[[float], str]
    field: str
    """Of a forecast."""


def page(advice: Advice) -> Iterator[Block]:
    yield Heading(recommendation(advice))
    yield from _qualifications(advice)
    times, outcome = _table(advice), slice(4, None)
    yield Table(("case", *times.headers[outcome]), [(r[0], *r[outcome]) for r in times.rows])
    yield Table(("one checkpoint", *times.headers[1:4]), [row[:4] for row in times.rows])
    yield Heading("Measured")
    yield from map(_measured, advice.choices)
    yield Heading("Projected and assumed")
    yield from _assumed(advice)


def recommendation(advice: Advice) -> str:
    text = _verdict(advice)
    if advice.unshared_by_hosts or not advice.choices[0].ceiling:
        return text
    return f"{text} This is the most that any stack could get; replay your own job to choose."


def _verdict(advice: Advice) -> str:
    first, even = advice.choices[0], advice.break_even
    if hosts := advice.unshared_by_hosts:
        names = [each.store for each in best_of_each_store(advice.choices)]
        return (
            f"No store can be recommended for {hosts:,} hosts: {listed(names, separator=' and ')} "
            f"{'is' if len(names) == 1 else 'are'} one host's local storage, and a host that dies "
            "takes its part of each checkpoint with it. Measure storage that all hosts share, "
            "with --strategy staged to write to the local disk first."
        )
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
        plan = f"save every {span(duration, first, 'interval_s')}"
        plan += f", for a goodput of {span(_percent, first, 'goodput')}"
        who = f"Choose {first.store} for {_method(first)}" if has_rival else first.label
        if has_rival and first.ceiling:
            who = f"{first.store} has the highest ceiling"
        if advice.winner and not has_rival:
            who += " is the best"
        return f"{who}: {plan}.{saving(advice) if has_rival else ''}{volatile(first)}"
    if even:
        own = next(each for each in advice.choices if each.store == even.store)
        lead = "leads as measured, and wins" if own is first else "wins"
        otherwise = "" if own is first else f" Otherwise choose {first.store}."
        return (
            f"{even.store} {lead} if it sustains {format_speed(even.mb_s * MB)} for "
            f"{counted(advice.gpus, 'GPU')}.{otherwise}{volatile(own)}"
        )
    if len({choice.checkpoint_size_bytes for choice in advice.choices}) > 1:
        return "No winner: the cases' checkpoints differ in size. --checkpoint-size sets one."
    stores = list(dict.fromkeys(each.store for each in advice.choices))
    leading = stores[:2] if len(stores) > 1 else [each.label for each in advice.choices[:2]]
    if len(stores) > 1 and any(each.best != each.worst for each in advice.choices):
        return (
            f"No winner: the ranges of {' and '.join(leading)} overlap, as this test is smaller "
            "than the job. Give the vendors' figures as --store-limit, or measure on more hosts."
        )
    return f"No winner: {' and '.join(leading)} are too close to tell apart."


def _method(choice: Choice) -> str:
    """Name a way to save as its users do."""
    if choice.ceiling:
        return f"ceiling, {choice.method.partition(', ')[2]}"
    in_background = (
        "" if choice.method.endswith(", sync") else f" ({choice.method.partition(', ')[2]})"
    )
    return f"{engine_title(choice.engine)}{in_background}"


def _qualifications(advice: Advice) -> Iterator[Block]:
    """Yield what belongs right under the recommendation."""
    if advice.unshared_by_hosts:
        yield Line("The figures hold only for failures after which every host comes back.", "wary")
    if advice.caveats:
        yield Line(caveat_line(advice.caveats), "wary")
    if even := advice.break_even:
        yield Line(
            f"Give its vendor's figure as --store-limit, or settle it on {even.hosts:,} hosts, "
            f"which write {format_size(even.payload_bytes)} in each save:"
        )
        yield ShellLine(even.command)
    for name, cause in advice.left_out.items():
        yield Line(f"Left out: {name}: {cause}", "wary")


def best_of_each_store(choices: Sequence[Choice]) -> list[Choice]:
    best: dict[str, Choice] = {}
    for choice in choices:
        best.setdefault(choice.store, choice)
    return list(best.values())


def columns(advice: Advice) -> list[Column]:
    loss = Column(loss_name(advice), format_rate, "lost_gpu_hours_per_day")
    return [
        Column("stall", duration, "cost_s"),
        Column("to durable", duration, "save_s"),
        Column("to restore", duration, "load_s"),
        Column("interval", duration, "interval_s"),
        Column("goodput", _percent, "goodput"),
        Column(loss.header, money, "cost_per_month") if advice.gpu_price else loss,
    ]


def row_of_today(today: Today, shown: Sequence[Column]) -> tuple[str, ...]:
    cells = {column.field: column.show(getattr(today.forecast, column.field)) for column in shown}
    if not today.is_durable_seen:
        cells["save_s"] = NONE
    if not today.has_resume:
        cells["load_s"] = NONE
    return "your job today", *cells.values()


def _table(advice: Advice) -> Table:
    shown = columns(advice)

    def row(label: str, choice: Choice) -> tuple[str, ...]:
        name = f"{label} (ceiling)" if choice.ceiling else label
        return name, *(span(column.show, choice, column.field) for column in shown)

    rows = [row(each.label, each) for each in advice.choices]
    if advice.today:
        rows.append(row_of_today(advice.today, shown))
    rows += (row(each.store, each) for each in best_of_each_store(advice.ceilings))
    return Table(("store", *(column.header for column in shown)), rows)


def loss_name(advice: Advice) -> str:
    if not advice.gpu_price:
        return "GPU-hours lost a day"
    return f"{advice.currency or 'cost'} a month"


def throughput(choice: Choice) -> str:
    return (
        f"saves at {format_rate(choice.measured_save_mb_s)} MB/s and loads at "
        f"{format_rate(choice.measured_load_mb_s)} MB/s, with "
        f"{format_size(choice.measured_payload_bytes)}"
    )


def _measured(choice: Choice) -> Line:
    ranks, hosts = max(choice.measured_ranks), max(choice.measured_hosts)
    where = f"{counted(ranks, 'rank')} on {counted(hosts, 'host')}"
    return Line(f"{choice.label}: {throughput(choice)} from {where}.")


def _assumed(advice: Advice) -> Iterator[Line]:
    for text, option in assumptions.of(advice):
        yield Line(f"{text} ({option})" if option else text)
    if advice.ceilings:
        yield Line(
            "A ceiling row takes the best stall, save and load that any engine had on that store."
        )
    elif advice.choices[0].ceiling:
        yield Line("The native engine shows the storage's ceiling, which no framework exceeds.")


def saving(advice: Advice) -> str:
    first, second, *_ = best_of_each_store(advice.choices)
    least = second.best.loss - first.worst.loss
    exact = first.best == first.worst and second.best == second.worst
    amount = f"{format_rate(least)} GPU-hours a day"
    if advice.gpu_price:
        amount = " ".join(filter(None, (money(least), advice.currency, "a month")))
        if first.store_price is None:
            amount = f"GPU time worth {amount}"
    return f" Compared with {second.store}, that saves {amount}{'' if exact else ' or more'}."


def volatile(choice: Choice) -> str:
    volatile = any(warning_kind(code).volatile for code in choice.warnings)
    return " But its saves are not durable." if volatile else ""


def _percent(share: float) -> str:
    return f"{share:.1%}"


def span(shown: Callable[[float], str], choice: Choice, field: str) -> str:
    start, end = map(shown, sorted(getattr(each, field) for each in (choice.best, choice.worst)))
    unit = end.lstrip("0123456789.,")
    bare = start.removesuffix(unit) if start.lstrip("0123456789.,") == unit else start
    return end if start == end else f"{bare} to {end}"
