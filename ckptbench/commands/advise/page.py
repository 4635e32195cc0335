"""Advice: the recommendation, a row for each store or choice, and what they rest on."""

from collections.abc import Callable, Iterator, Sequence

from ckptbench.analysis.caveats import caveat_line
from ckptbench.analysis.warnings import WARNINGS, warning_kind
from ckptbench.commands.advise.advice import LEAST_GOODPUT, Advice, Choice
from ckptbench.commands.advise.cluster import GPU_HOURS_PER_FAILURE
from ckptbench.report.conclusions import nouns_of
from ckptbench.report.document import Block, Heading, Line, ShellLine, Table
from ckptbench.report.figures import NONE, duration
from ckptbench.specs.engines import engine_title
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
        plan = f"save every {_span(duration, first, 'interval_s')}"
        plan += f", for a goodput of {_span(_percent, first, 'goodput')}"
        who = f"Choose {first.store} for {method(first)}" if has_rival else first.label
        if has_rival and first.ceiling:
            who = f"{first.store} has the highest ceiling"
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
    if len(stores) > 1 and any(each.best != each.worst for each in advice.choices):
        return (
            f"No winner: the ranges of {' and '.join(leading)} overlap, as this test is smaller "
            "than the job. Give the vendors' figures as --store-limit, or measure on more hosts."
        )
    return f"No winner: {' and '.join(leading)} are too close to tell apart."


def method(choice: Choice) -> str:
    """Name a way to save as its users do."""
    if choice.ceiling:
        return f"ceiling, {choice.method.partition(', ')[2]}"
    in_background = (
        "" if choice.method.endswith(", sync") else f" ({choice.method.partition(', ')[2]})"
    )
    return f"{engine_title(choice.engine)}{in_background}"


def qualifications(advice: Advice) -> Iterator[Block]:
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
    ceilings = [(f"{each.store} (ceiling)", each) for each in best_of_each_store(advice.ceilings)]
    rows = [
        (label, *(_span(shown, choice, field) for shown, field in columns.values()))
        for label, choice in (*zip(labels, choices, strict=True), *ceilings)
    ]
    if today := advice.today:
        cells = {field: shown(getattr(today.forecast, field)) for shown, field in columns.values()}
        if not today.is_durable_seen:
            cells["save_s"] = NONE
        if not today.has_resume:
            cells["load_s"] = NONE
        rows.insert(len(choices), ("your job today", *cells.values()))
    return Table(("store", *columns), rows)


def loss_name(advice: Advice) -> str:
    if not advice.gpu_price:
        return "GPU-hours lost a day"
    return f"{advice.currency or 'cost'} a month"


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
    yield (
        f"Each host has {advice.gpus_per_host} of the {counted(advice.gpus, 'GPU')} "
        "(--gpus-per-host), and moves at most what a host of the test did."
    )
    if quoted := [text for c in best_of_each_store(choices) if (text := _quoted_limits(c))]:
        yield f"These limits are quoted, and were not measured: {'; '.join(quoted)}."
    if limits := [each.dirty_limit_bytes for each in choices if each.dirty_limit_bytes]:
        yield (
            f"A stall ends in the page cache, up to {format_size(min(limits))} on a host "
            "(--dirty-limit). Past that, the store sets its pace."
        )
    if today := advice.today:
        resume = "" if today.has_resume else ", no time for a resume, as none was recorded"
        yield (
            f"Your job today has the times and the pace of its recording, with "
            f"{format_size(today.checkpoint_size_bytes)} from {counted(today.ranks, 'rank')}"
            f"{resume}, and no store's price."
        )
    if any(choice.best != choice.worst for choice in choices):
        yield (
            "A range spans two bounds: the rate grows with every host, or the measured rate is "
            "already the store's limit."
        )
    origin = "--restart-time"
    if advice.job_start_s:
        origin += f", and the {duration(advice.job_start_s)} that your job took to start"
    gpu_hours = advice.mtbf_s * advice.gpus / 3600
    source = ", MLCommons' figure" if round(gpu_hours) == GPU_HOURS_PER_FAILURE else ""
    yield (
        f"The job fails once in {duration(advice.mtbf_s)}, which is once in "
        f"{format_rate(gpu_hours)} GPU-hours{source} (--mtbf). A restart takes "
        f"{duration(advice.restart_time_s)} besides its load ({origin})."
    )
    price = ""
    if advice.gpu_price:
        price = f", at {f'{advice.gpu_price:g} {advice.currency}'.strip()} an hour (--gpu-price)"
    priced = [c for c in best_of_each_store(choices) if c.store_price is not None]
    of_stores = "The storage's own price is not in it (--store-price)."
    if priced:
        prices = ", ".join(f"{each.store} {money(each.store_price or 0)}" for each in priced)
        of_stores = f"It includes each store's price: {prices}."
    yield (
        f"The {'cost' if price else 'loss'} is the GPU time that checkpoints and failures take "
        f"together{price}. {of_stores}"
    )
    if advice.ceilings:
        yield (
            "A ceiling has the shortest stall, save and load of the native engine and of the "
            "frameworks on that store."
        )
    elif choices[0].ceiling:
        yield "The native engine is the storage's ceiling: a framework gets that much at most."
    for kind in WARNINGS.values():
        names = [choice.label for choice in choices if kind.code in choice.warnings]
        if kind.doubt and names and kind.code not in _CONTAINED_IN_CAVEATS:
            who = "Each case" if len(names) == len(choices) else listed(names, 3, "; ")
            yield f"{who} {kind.doubt}."


def _quoted_limits(choice: Choice) -> str | None:
    writes, reads = choice.store_limit_mb_s, choice.read_limit_mb_s
    if writes and writes == reads:
        return f"{choice.store} {format_speed(writes * MB)}"
    limits = (("writes", writes), ("reads", reads))
    parts = [f"{format_speed(mb_s * MB)} for {name}" for name, mb_s in limits if mb_s]
    return f"{choice.store} {' and '.join(parts)}" if parts else None


def _saving(advice: Advice) -> str:
    first, second, *_ = best_of_each_store(advice.choices)
    least = second.best.loss - first.worst.loss
    exact = first.best == first.worst and second.best == second.worst
    amount = f"{format_rate(least)} GPU-hours a day"
    if advice.gpu_price:
        amount = " ".join(filter(None, (money(least), advice.currency, "a month")))
        if first.store_price is None:
            amount = f"GPU time worth {amount}"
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
