"""The changes that a job's stack offers it, and the combinations that they can form."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import asdict
from importlib import metadata

from ckptbench.analysis.schema import Tunables
from ckptbench.jobs.advice import advice_of
from ckptbench.planning.config import Config
from ckptbench.probe.stacks import STACKS
from ckptbench.probe.stacks.advice import HUGE, TUNING, Offer, Setup
from ckptbench.probe.stacks.s3fs import SMALL_BLOCK_BYTES
from ckptbench.workloads.kinds import Habits

_MOST_PARTS = 10_000


def setup_of(config: Config, habits: Habits | None, size_bytes: int) -> Setup:
    """Describe the job that a case replays. With no job, take the installed stack's defaults."""
    huge = [HUGE] if size_bytes > _MOST_PARTS * SMALL_BLOCK_BYTES else []
    if not habits:
        advice, versions = advice_of(config.engine), {}
        for package in {name for offer in advice.offers for name in offer.needs.since}:
            with suppress(metadata.PackageNotFoundError):
                versions[package] = metadata.version(package)
        return Setup(config.engine, frozenset((*advice.usual_traits, *huge)), versions)
    # Lines for the library that writes the bytes cannot be pasted into a stack that is built on it.
    own = STACKS.get(habits.stack)
    stack = own.name if own and config.engine in (own.name, own.engine) else ""
    return Setup(stack, frozenset((*habits.traits, *huge)), dict(habits.versions))


def engine_options(config: Config) -> dict[str, list[str | int | bool]]:
    """List the values that a stack's offers give its engine's own options, after the defaults."""
    defaults = asdict(config.engine_spec.options())
    values: dict[str, list[str | int | bool]] = {}
    for offer in advice_of(config.engine).offers:
        if offer.settings.keys() <= defaults.keys() and TUNING not in offer.needs.lacks:
            for field, value in offer.settings.items():
                values.setdefault(field, [defaults[field]]).append(value)
    return values


def settings_of(offers: Sequence[Offer]) -> Tunables:
    return {field: value for offer in offers for field, value in offer.settings.items()}


def can_be_combined(offers: Sequence[Offer], config_with: Callable[[Tunables], Config]) -> bool:
    return all(
        offer.is_open(config_with(settings_of(offers[:index])))
        for index, offer in enumerate(offers)
    )


def with_offer(
    kept: Sequence[Offer], offer: Offer, config_with: Callable[[Tunables], Config]
) -> list[Offer]:
    """Add an offer, and drop those that it replaces. One that it builds on stays."""
    replaced = [each for each in kept if each.settings.keys() <= offer.settings.keys()]
    rest = [*(each for each in kept if each not in replaced), offer]
    return rest if can_be_combined(rest, config_with) else [*kept, offer]
