"""Findings on checkpoints that the job sent on to another place."""

import os
import shlex
from collections.abc import Sequence

from ckptbench.analysis.schema import Case
from ckptbench.jobs.commands import has_arrived
from ckptbench.jobs.events import Command, CommandEnd
from ckptbench.jobs.written import Written
from ckptbench.redaction import redact_url
from ckptbench.units import counted


def failed(case: Case, written: Sequence[Written]) -> str | None:
    found = [
        (save.step, command, end.exit_code)
        for save, each in zip(case.saves, written, strict=True)
        for command, end in _unconfirmed(each)
        if end and end.exit_code and command.has_verdict
    ]
    if not found:
        return None
    (step, command, exit_code), steps = found[0], {step for step, *_ in found}
    how = f"exited with code {exit_code}" if exit_code > 0 else f"was ended by signal {-exit_code}"
    return (
        f"{len(steps):,} of {counted(len(written), 'checkpoint')} did not arrive. At step "
        f"{step:,}, {command.program} {how} while copying {os.path.basename(command.source)} to "
        f"{redact_url(command.destination)}. To fix that, run the command with "
        "`subprocess.run(..., check=True)`, and delete the local files only after it has returned."
    )


def unseen(case: Case, written: Sequence[Written]) -> str | None:
    for save, each in zip(case.saves, written, strict=True):
        for command, end in _unconfirmed(each):
            if end and not command.has_verdict:
                why = f"its shell hides the exit code of {command.program}"
            elif end and end.exit_code is None:
                why = f"the exit code of {command.program} was not seen"
            elif not end and each.calls.attempt.has_ended:
                why = f"{command.program} was still running when the job ended"
            else:
                continue
            place = shlex.quote(redact_url(command.destination))
            return (
                f"The checkpoint of step {save.step:,} may not have arrived, since {why}. "
                f"`ckptbench verify {place}` checks it. To fix that, wait for each command and "
                "check its exit code."
            )
    if count := sum(each.went_elsewhere and not each.calls.commands for each in written):
        return (
            f"The job deleted the files of {counted(count, 'checkpoint')} right after writing "
            "them. If it sent them elsewhere first, that route was not seen, so nothing is known "
            "of whether they arrived. `ckptbench verify` on their final place checks them."
        )
    return None


def _unconfirmed(written: Written) -> list[tuple[Command, CommandEnd | None]]:
    """A job may try again, and the last try of each source counts."""
    last = {(c.source, c.destination): (c, end) for c, end in written.calls.commands}
    return [each for each in last.values() if not has_arrived(*each)]
