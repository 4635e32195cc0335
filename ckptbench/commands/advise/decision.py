"""Advice on one printed page, for a reader who will never run the tool."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ckptbench.analysis.caveats import caveat_line
from ckptbench.commands.advise import assumptions
from ckptbench.commands.advise import page as words
from ckptbench.commands.advise.advice import LEAST_GOODPUT, Advice, Choice
from ckptbench.report.document import Block, Heading, Line, Table
from ckptbench.report.figures import duration
from ckptbench.report.html.templates import render
from ckptbench.specs.engines import engine_title
from ckptbench.units import MB, counted, format_speed, listed

# What fits on one page.
_MOST_STORES, _MOST_LEFT_OUT = 5, 2
_WIDEST_RANGE = 3
"""A range whose ends differ by a larger factor helps nobody to decide."""
_NOT_KNOWN = "not known"
_HEADERS = {
    "cost_s": "training pauses",
    "save_s": "a save takes",
    "load_s": "a load takes",
    "interval_s": "save every",
    "goodput": "useful GPU time",
}


class _Bar(NamedTuple):
    store: str
    least_percent: float
    more_percent: float
    text: str


def to_decision_page(advice: Advice) -> str:
    stores = words.best_of_each_store(advice.choices)
    shown = stores[:_MOST_STORES]
    table = _table(advice, shown)
    bars = _bars(advice, shown, table)
    caption = "Shorter is better."
    if any(bar.more_percent for bar in bars):
        caption += " The pale part of a bar is uncertain."
    if left := len(stores) - len(shown):
        caption += f" The page leaves out {counted(left, 'slower option')}."
    headline, reason = _verdict(advice, stores)
    loss_name = words.loss_name(advice)
    return render(
        "decision.html.jinja",
        title="Checkpoint storage decision",
        opening=[Heading(headline), Line(reason), *_qualifications(advice, shown)],
        gpus=counted(advice.gpus, "GPU"),
        table=table,
        has_projections=any(cell != _NOT_KNOWN for row in table.rows for cell in row[1:]),
        chart_title=loss_name[0].upper() + loss_name[1:],
        bars=bars,
        caption=caption,
        notes={
            "What was measured": [_measured(each) for each in shown],
            "What was assumed": [each.text for each in assumptions.of(advice)],
        },
    )


def _verdict(advice: Advice, stores: Sequence[Choice]) -> tuple[str, str]:
    """Give the headline, and the sentence that explains it."""
    first, names = stores[0], [each.store for each in stores]
    if hosts := advice.unshared_by_hosts:
        return (
            f"None of the tested storage suits a job on {hosts:,} machines.",
            "Only local disks were tested, and a machine that fails takes its part of each "
            "checkpoint with it. Test storage that all machines share.",
        )
    if all(choice.best.goodput < LEAST_GOODPUT for choice in advice.choices):
        return (
            "This job fails too often for any of the tested storage.",
            f"With a failure every {duration(advice.mtbf_s)}, it would keep under "
            f"{LEAST_GOODPUT:.0%} of its training.",
        )
    if advice.confounded:
        return (
            "This test cannot name a winner.",
            "The options were tested with different settings. Test them again with the same ones.",
        )
    if len(stores) == 1:
        return (
            f"Only {first.store} was tested.",
            f"The table shows what checkpoints on it would cost.{words.volatile(first)}",
        )
    if advice.winner:
        return f"Choose {first.store}.", f"{words.saving(advice)}{words.volatile(first)}".strip()
    if even := advice.break_even:
        own = next(each for each in stores if each.store == even.store)
        otherwise = "" if own is first else f" Otherwise choose {first.store}."
        return (
            f"Choose {even.store} if it sustains {format_speed(even.mb_s * MB)}.",
            f"The test was too small to show that.{otherwise}{words.volatile(own)}",
        )
    reason = "They are too close to tell apart."
    if len({choice.checkpoint_size_bytes for choice in advice.choices}) > 1:
        reason = "They were tested with checkpoints of different sizes."
    elif any(each.best != each.worst for each in stores):
        reason = "The test was much smaller than the job, so either could be cheaper."
    return f"This test cannot decide between {names[0]} and {names[1]}.", reason


def _qualifications(advice: Advice, shown: Sequence[Choice]) -> Iterator[Block]:
    unknown = [each.store for each in shown if any(_is_too_wide(each, f) for f in _HEADERS)]
    if advice.break_even:
        unknown = list(dict.fromkeys([advice.break_even.store, *unknown]))
    if unknown and not advice.unshared_by_hosts:
        names = listed(unknown, separator=" and ")
        yield Line(
            f"Still needed: the total write and read throughput of {names} for "
            f"{counted(advice.gpus, 'GPU')}. Ask the vendor for it, or test on more machines.",
            "wary",
        )
    if advice.choices[0].ceiling:
        yield Line("These are the storage's best possible figures. A real job may get less.")
    if advice.caveats:
        yield Line(caveat_line(advice.caveats), "quiet")
    for name, cause in list(advice.left_out.items())[:_MOST_LEFT_OUT]:
        yield Line(f"Left out: {name}, because {cause}.", "quiet")


def _is_too_wide(choice: Choice, field: str) -> bool:
    """For the useful share of the time, it is the lost share that must be known."""
    field = "loss" if field == "goodput" else field
    low, high = sorted(getattr(each, field) for each in (choice.best, choice.worst))
    return bool(high > _WIDEST_RANGE * low)


def _table(advice: Advice, shown: Sequence[Choice]) -> Table:
    columns = words.columns(advice)

    def cells(choice: Choice) -> Iterator[str]:
        for column in columns:
            is_wide = _is_too_wide(choice, column.field)
            yield _NOT_KNOWN if is_wide else words.span(column.show, choice, column.field)

    rows = [(_name(each), *cells(each)) for each in shown]
    if advice.today:
        rows.append(words.row_of_today(advice.today, columns))
    headers = (_HEADERS.get(column.field, column.header) for column in columns)
    return Table(("storage", *headers), rows)


def _name(choice: Choice) -> str:
    in_background = "" if choice.method.endswith(", sync") else ", saving in the background"
    with_stack = "" if choice.ceiling else f" with {engine_title(choice.engine)}"
    return f"{choice.store}{with_stack}{in_background}"


def _bars(advice: Advice, shown: Sequence[Choice], table: Table) -> list[_Bar]:
    losses = [(each.store, each.best.loss, each.worst.loss) for each in shown]
    if advice.today:
        losses.append(("your job today", advice.today.forecast.loss, advice.today.forecast.loss))
    rows = zip(losses, table.rows, strict=True)
    known = [(*loss, str(row[-1])) for loss, row in rows if row[-1] != _NOT_KNOWN]
    percent = 100 / (max((most for _, _, most, _ in known), default=0) or 1)
    return [
        _Bar(name, round(least * percent, 1), round((most - least) * percent, 1), text)
        for name, least, most, text in known
    ]


def _measured(choice: Choice) -> str:
    hosts = counted(max(choice.measured_hosts), "machine")
    return f"{_name(choice)}: {words.throughput(choice)} from {hosts}."
