"""Advice on one printed page, for whoever signs the order."""

from typing import NamedTuple

from ckptbench.commands.advise import page as words
from ckptbench.commands.advise.advice import Advice
from ckptbench.report.document import Heading
from ckptbench.report.html.templates import render
from ckptbench.units import counted

# What fits on one page.
_MOST_STORES, _MOST_QUALIFICATIONS = 5, 4


class _Bar(NamedTuple):
    store: str
    least_percent: float
    more_percent: float
    text: str


def to_decision_page(advice: Advice) -> str:
    stores = words.best_of_each_store(advice.choices)
    shown = stores[:_MOST_STORES]
    table = words.table(advice, shown, [f"{each.store}, {words.method(each)}" for each in shown])
    losses = [(each.best.loss, each.worst.loss) for each in shown]
    names = [each.store for each in shown]
    if advice.today:
        losses.append((advice.today.forecast.loss, advice.today.forecast.loss))
        names.append("your job today")
    percent = 100 / (max(most for _, most in losses) or 1)
    bars = [
        _Bar(name, round(least * percent, 1), round((most - least) * percent, 1), str(row[-1]))
        for name, (least, most), row in zip(names, losses, table.rows, strict=False)
    ]
    caption = "Shorter is better. Each store is shown with its best way to save."
    if any(bar.more_percent for bar in bars):
        caption += " The pale part is still uncertain."
    if left := len(stores) - len(shown):
        caption += f" Left out: {counted(left, 'slower store')}."
    qualifications = list(words.qualifications(advice))[:_MOST_QUALIFICATIONS]
    return render(
        "decision.html.jinja",
        title="Checkpoint storage decision",
        opening=[Heading(words.recommendation(advice)), *qualifications],
        gpus=counted(advice.gpus, "GPU"),
        table=table,
        chart_title=words.loss_name(advice)[0].upper() + words.loss_name(advice)[1:],
        bars=bars,
        caption=caption,
        notes={
            "Measured": [*words.measured(shown)],
            "Projected and assumed": [*words.assumed(advice)],
        },
    )
