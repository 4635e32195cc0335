"""The kinds of case that have a page of their own, in place of a benchmark's."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from ckptbench.analysis.caseruns import CaseRun
from ckptbench.analysis.schema import Case
from ckptbench.commands.drill.job import page as job_drill
from ckptbench.commands.record import page as recording
from ckptbench.commands.restore.existing import page as users_files
from ckptbench.commands.verify import page as verification
from ckptbench.report import phrases
from ckptbench.report.document import Block, Line
from ckptbench.report.formats.junit import TestCase

Page = Callable[[Sequence[CaseRun]], Iterable[Block]]


class View(NamedTuple):
    shows: Callable[[Case], object]
    page: Page
    opening: Page
    """What the HTML report begins with."""
    has_details: bool = False
    """A benchmark's tables of ranks and requests apply to it too."""
    is_a_verdict: bool = False
    """It passes or fails, so it is shown by itself and not compared with other cases."""
    tests: Callable[[Case], Iterable[TestCase]] | None = None
    """Its checks, for JUnit. With none, the case is one test."""


def view_of(runs: Sequence[CaseRun]) -> View | None:
    """Find the view that shows all of these cases."""
    return next((view for view in _VIEWS if runs and all(view.shows(r.case) for r in runs)), None)


def first_verdicts(runs: Sequence[CaseRun]) -> list[CaseRun]:
    """Pick the cases of the first view that gives any of them a verdict."""
    groups = ([run for run in runs if view.shows(run.case)] for view in _VIEWS if view.is_a_verdict)
    return next(filter(None, groups), [])


def tests_of(run: CaseRun) -> list[TestCase]:
    view, case = view_of([run]), run.case
    tests = list(view.tests(case)) if view and view.tests else []
    if run.fault and not any(each.outcome == "failure" for each in tests):
        return [*tests, TestCase(run.result.command, case.id, run.fault, "failure", case.status)]
    return tests or [TestCase(run.result.command, case.id, phrases.answer(case))]


def _each(page: Callable[[Case], Iterable[Block]]) -> Page:
    return lambda runs: (block for run in runs for block in page(run.case))


def _recording_opening(case: Case) -> Iterator[Block]:
    yield from recording.opening(case)
    yield from (Line(text, "wary") for _, text in phrases.warnings([case]))


_VIEWS = (
    View(
        lambda case: case.verification,
        _each(verification.page),
        _each(verification.page),
        is_a_verdict=True,
        tests=verification.tests,
    ),
    View(lambda case: case.job, _each(recording.page), _each(_recording_opening)),
    View(
        lambda case: case.is_drilled_job,
        _each(job_drill.page),
        _each(job_drill.page),
        is_a_verdict=True,
        tests=job_drill.tests,
    ),
    View(lambda case: case.is_of_users_files, users_files.page, users_files.page, has_details=True),
)
