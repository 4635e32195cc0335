"""The part of a stack's advice that holds for one job."""

from collections.abc import Iterable, Mapping

from ckptbench.probe.stacks import STACKS
from ckptbench.probe.stacks.advice import (
    IN_BACKGROUND,
    IN_BUCKET,
    SEVERAL_WRITERS,
    Advice,
    Fix,
    Offer,
    Problem,
    Setup,
    lines_of,
)
from ckptbench.probe.stacks.plain import OF_OWN_CODE


def advice_of(stack: str) -> Advice:
    return STACKS[stack].advice if stack in STACKS else OF_OWN_CODE


def observed_setup(
    stack: str,
    traits: Iterable[str],
    versions: Mapping[str, str],
    *,
    in_bucket: bool,
    in_background: bool,
    writers: int,
) -> Setup:
    seen = {IN_BUCKET: in_bucket, IN_BACKGROUND: in_background, SEVERAL_WRITERS: writers > 1}
    return Setup(stack, frozenset((*traits, *(name for name in seen if seen[name]))), versions)


def offers_for(setup: Setup) -> list[Offer]:
    return [offer for offer in advice_of(setup.stack).offers if offer.needs.are_met_by(setup)]


def fixes_for(problem: Problem, setup: Setup) -> list[Fix]:
    fixes = advice_of(setup.stack).fixes
    return [fix for fix in fixes if problem in fix.problems and fix.needs.are_met_by(setup)]


def fix_sentence(problem: Problem, setup: Setup) -> str:
    """Say what fixes a problem, to go on from "To fix that, ". It is empty if nothing is known."""
    return ". Also ".join(fix.sentence for fix in fixes_for(problem, setup))


def code_for(stack: str, messages: Iterable[str]) -> list[str]:
    """Give the code of the fixes that some messages recommend. A result stores only those."""
    text = "\n".join(messages)
    named = [fix for fix in advice_of(stack).fixes if fix.sentence in text]
    return lines_of(block for fix in named for block in fix.code)
