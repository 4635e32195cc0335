"""`ckptbench record`."""

import os
import sys
import traceback
from dataclasses import replace

from ckptbench.cli import console
from ckptbench.cli.command import Argument, Command, Raw
from ckptbench.commands.fixcode import fix_code
from ckptbench.commands.outputs import Outputs
from ckptbench.commands.record.jobprocess import JobProcess, NotStartedError
from ckptbench.commands.record.page import page
from ckptbench.commands.record.recorder import Recorder, SpoolFullError
from ckptbench.errors import UsageError, message_of
from ckptbench.options.option import Option
from ckptbench.options.values import text
from ckptbench.planning.request import parse_request, pick_options
from ckptbench.report import phrases

_OPTIONS = {
    name: replace(option, group=None)
    for name, option in pick_options("output", "label", "verbose").items()
} | {
    "spool": Option(
        text("FOLDER"),
        "The folder for the job's events while it runs. Hosts that share it produce one result. "
        "Default: next to the result.",
    )
}


def record(command: list[str], raw: Raw) -> int:
    """Measure what checkpoints cost your training job, with no change to its code.

    It exits with the job's own exit code.
    """
    if sys.platform != "linux":
        raise UsageError("recording needs Linux; saved results can be read anywhere")
    request = parse_request(raw, _OPTIONS)
    outputs = Outputs("record", request.invocation)
    try:
        recorder = Recorder(request, outputs)
    except SpoolFullError as error:
        exit_code = JobProcess(command, os.environ).wait()
        console.error(f"the job was not recorded: {error}")
        return exit_code
    try:
        job = JobProcess(command, recorder.environment)
    except NotStartedError as error:
        recorder.abandon(error.exit_code)
        raise
    recorder.follow()
    exit_code = job.wait()
    try:
        _report(recorder, exit_code)
    except Exception as error:  # The job's exit code is the job's, whatever has failed here.
        if request.invocation.verbose:
            console.tell("", traceback.format_exc())
        console.error(f"the recording could not be finished: {message_of(error)}")
    return exit_code


def _report(recorder: Recorder, exit_code: int) -> None:
    problems: list[str] = []
    if result := recorder.finish(exit_code):
        saved, problems = recorder.save(result)
        console.write("\n", sys.stderr)
        console.show(page(result.cases[0]), sys.stderr)
        for code, message in phrases.run_warnings(result):
            console.warn(code, message)
        console.show(fix_code(result.cases[0]), sys.stderr)
        if result.error:
            console.note(result.error)
        for path in recorder.set_aside:
            console.note(f"another job's recording was in the way, and is now {path}")
        for export in saved:
            console.tell("saved", str(export.path))
    for problem in problems:
        console.error(f"{problem}; `ckptbench report {recorder.session.shown}` has the recording")
    if not problems:
        recorder.leave()


COMMAND = Command(
    "record",
    record,
    _OPTIONS,
    Argument("-- COMMAND...", "Your job, as you would start it.", many=True),
    examples=("-o job.json -- torchrun --nproc-per-node 8 train.py",),
    runs_a_job=True,
)
