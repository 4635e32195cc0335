"""What a piece of advice rests on, in words that need no knowledge of ckptbench."""

from collections.abc import Iterator
from typing import NamedTuple

from ckptbench.analysis.warnings import WARNINGS
from ckptbench.commands.advise.advice import Advice, Choice
from ckptbench.commands.advise.cluster import GPU_HOURS_PER_FAILURE
from ckptbench.report.figures import duration
from ckptbench.units import MB, counted, format_rate, format_size, format_speed, listed


class Assumption(NamedTuple):
    text: str
    option: str = ""
    """The option that changes it."""


def of(advice: Advice) -> Iterator[Assumption]:
    yield from _of_the_job(advice)
    yield from _of_the_storage(advice)
    yield from _of_failures(advice)
    yield from _of_the_cost(advice)
    yield from _doubts(advice)


def money(amount: float) -> str:
    """Three digits are all that a forecast has."""
    return f"{float(f'{amount:.3g}'):,.0f}" if amount >= 10 else f"{amount:.2f}"


def _of_the_job(advice: Advice) -> Iterator[Assumption]:
    sizes = sorted({choice.checkpoint_size_bytes for choice in advice.choices})
    yield Assumption(f"A checkpoint is {listed([*map(format_size, sizes)])}.", "--checkpoint-size")
    yield Assumption(
        f"Each machine has {advice.gpus_per_host} of the {counted(advice.gpus, 'GPU')}, and moves "
        "data no faster than a machine of the test did.",
        "--gpus-per-host",
    )
    if today := advice.today:
        resume = "" if today.has_resume else " No resume was recorded, so its time is left out."
        yield Assumption(
            f"Your job today saves {format_size(today.checkpoint_size_bytes)} as fast and as often "
            f"as it did when it was recorded. Its storage has no price here.{resume}"
        )


def _of_the_storage(advice: Advice) -> Iterator[Assumption]:
    choices = advice.choices
    if quoted := list(dict.fromkeys(filter(None, map(_quoted_limits, choices)))):
        yield Assumption(f"These limits are quoted, and were not measured: {'; '.join(quoted)}.")
    if limits := [each.dirty_limit_bytes for each in choices if each.dirty_limit_bytes]:
        yield Assumption(
            f"Each machine can hold {format_size(min(limits))} of a save in its memory while "
            "training goes on. For the rest, training waits for the storage.",
            "--dirty-limit",
        )
    if any(choice.best != choice.worst for choice in choices):
        yield Assumption(
            "At the better end of a range, throughput grows with every added machine. At the "
            "worse end, the test had already reached the storage's limit.",
            "--store-limit",
        )


def _of_failures(advice: Advice) -> Iterator[Assumption]:
    gpu_hours = advice.mtbf_s * advice.gpus / 3600
    source = ", MLCommons' figure" if round(gpu_hours) == GPU_HOURS_PER_FAILURE else ""
    yield Assumption(
        f"The job fails once in {duration(advice.mtbf_s)}, which is once in "
        f"{format_rate(gpu_hours)} GPU-hours{source}.",
        "--mtbf",
    )
    own = ""
    if advice.job_start_s:
        own = f" That includes the {duration(advice.job_start_s)} that your job took to start."
    restart = f"A restart takes {duration(advice.restart_time_s)} besides its load."
    yield Assumption(restart + own, "--restart-time")


def _of_the_cost(advice: Advice) -> Iterator[Assumption]:
    lost = "the GPU time that checkpoints and failures take together"
    if advice.gpu_price:
        price = f"{advice.gpu_price:g} {advice.currency}".strip()
        yield Assumption(f"The cost is {lost}, at {price} an hour.", "--gpu-price")
    else:
        yield Assumption(f"The loss is {lost}.", "--gpu-price")
    prices = {c.store: c.store_price for c in advice.choices if c.store_price is not None}
    if prices:
        named = ", ".join(f"{store} {money(amount)}" for store, amount in prices.items())
        yield Assumption(f"It includes each store's price: {named}.")
    else:
        yield Assumption("The price of the storage itself is not included.", "--store-price")


def _doubts(advice: Advice) -> Iterator[Assumption]:
    for kind in WARNINGS.values():
        names = [choice.label for choice in advice.choices if kind.code in choice.warnings]
        if kind.doubt and names:
            who = "Each test" if len(names) == len(advice.choices) else listed(names, 3, "; ")
            yield Assumption(f"{who} {kind.doubt}.")


def _quoted_limits(choice: Choice) -> str | None:
    writes, reads = choice.store_limit_mb_s, choice.read_limit_mb_s
    if writes and writes == reads:
        return f"{choice.store} {format_speed(writes * MB)}"
    limits = (("writes", writes), ("reads", reads))
    parts = [f"{format_speed(mb_s * MB)} for {name}" for name, mb_s in limits if mb_s]
    return f"{choice.store} {' and '.join(parts)}" if parts else None
