"""`ckptbench gate`."""

import os

from ckptbench.analysis.phases import join_phases
from ckptbench.cli import console
from ckptbench.cli.command import Command, Raw
from ckptbench.commands.analysing import RESULTS, Presenter, shared_options
from ckptbench.commands.archive import Archive, read_results
from ckptbench.commands.gate.baselines import Gate
from ckptbench.commands.gate.junit import to_junit
from ckptbench.commands.gate.page import page, sentence
from ckptbench.commands.gate.rules import Rules
from ckptbench.commands.gate.verdicts import Outcome
from ckptbench.errors import UsageError
from ckptbench.options.option import Option, options_of
from ckptbench.options.values import FLAG, text
from ckptbench.planning.request import parse_request, pick_options
from ckptbench.report.exports import Format, page_formats
from ckptbench.report.formats.jsonfile import to_json
from ckptbench.report.formats.markdown import to_markdown

_PLACE = text("PLACE")
_FORMATS = (*page_formats(page), Format("junit", to_junit, (".xml",)))
_OPTIONS = (
    {
        "baseline": Option(
            _PLACE,
            "The earlier results: a file, a folder or a bucket prefix.",
            repeat=True,
            group="History",
        ),
        "pinned": Option(
            _PLACE,
            "Also compare with this fixed result, which catches gradual slowdowns.",
            repeat=True,
            group="History",
        ),
        "record": Option(
            FLAG, "If the gate passes, add the results to the baseline.", group="History"
        ),
    }
    | options_of(Rules)
    | pick_options("config")
    | shared_options("Also write FILE.xml (JUnit), FILE.md or FILE.json; repeatable.")
)


def gate(places: list[str], raw: Raw) -> int:
    """Fail a CI build, with exit code 1, if results are slower than a baseline or a budget."""
    request = parse_request(raw, _OPTIONS, "gate")
    given = request.settings
    baseline, pinned = (given.get(name, ()) for name in ("baseline", "pinned"))
    presenter = Presenter(request.invocation, _FORMATS, [*places, *baseline, *pinned])
    checker = Gate(
        request.holder(Rules),
        [Archive(place, request, console.note) for place in baseline],
        [Archive(place, request, console.note) for place in pinned],
        record=given.get("record", False),
    )
    candidates = join_phases(read_results(places, request, console.note))
    outcome = checker.judge(candidates)
    checker.record(candidates, outcome, to_json)
    presenter.present(outcome, page)
    _add_step_summary(outcome)
    if outcome.exit_code == UsageError.exit_code:
        first = next(check for check in outcome.checks if check.fails)
        console.error(
            f"nothing could be compared: {first.subject} is {sentence(first)}; for an intended "
            "change, give --accept REASON"
        )
    return outcome.exit_code


def _add_step_summary(outcome: Outcome) -> None:
    if name := os.environ.get("GITHUB_STEP_SUMMARY"):
        try:
            with open(name, "a", encoding="utf-8") as summary:
                summary.write(f"\n{to_markdown(page(outcome))}")
        except OSError as error:
            console.note(f"cannot add to GITHUB_STEP_SUMMARY, {name}: {error.strerror}")


COMMAND = Command(
    "gate",
    gate,
    _OPTIONS,
    RESULTS,
    most_needed=(
        *("baseline", "init", "record", "accept", "budget", "max_slowdown", "metric", "strict"),
        *("output", "json"),
    ),
    examples=(
        "new.json --baseline old.json",
        "new.json --baseline s3://bucket/history --record -o gate.xml",
        "new.json --budget 'save_mb_s>=500'",
    ),
)
