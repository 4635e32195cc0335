"""Add to each save the commands that copied it to another place, such as `aws s3 cp`."""

import os
from bisect import bisect_right
from collections.abc import Sequence

from msgspec import structs

from ckptbench.jobs.attempts import Act, Attempt
from ckptbench.jobs.events import Command, CommandEnd
from ckptbench.jobs.saves import SaveCalls
from ckptbench.probe.call import WRITING, Role

_MOST_SAVES_BACK = 8


def follow_commands(attempt: Attempt, saves: Sequence[SaveCalls]) -> None:
    for act in attempt.acts:
        for command in act.call.commands:
            begun = bisect_right(saves, command.start + act.shift_s, key=lambda save: save.start)
            for save in reversed(saves[max(begun - _MOST_SAVES_BACK, 0) : begun]):
                if files := _files_below(command.source, save):
                    _add(save, act, command, files)
                    break


def has_arrived(command: Command, end: CommandEnd | None) -> bool:
    return command.has_verdict and end is not None and end.exit_code == 0


def _files_below(source: str, save: SaveCalls) -> dict[str, int]:
    """Size a save's files that lie at or below a path, by the names they were written with."""
    files = {path: size for act in save.acts for path, size in act.call.files.items()}
    files |= {p: size for act in save.acts for look in act.looks for p, size in look.found.items()}
    return {
        p: size for p, size in files.items() if f"{save.final_path(p)}/".startswith(f"{source}/")
    }


def _add(save: SaveCalls, starter: Act, command: Command, files: dict[str, int]) -> None:
    """A command that succeeded counts as one more call of the save."""
    end = starter.log.command_ends.get(command.number)
    save.commands.append((command, end))
    if not (end and has_arrived(command, end)):
        return

    def copied(path: str) -> str:
        return command.destination + save.final_path(path).removeprefix(command.source)

    is_beside = os.path.dirname(command.source) == os.path.dirname(command.destination)
    is_a_second_copy = is_beside and command.program != "mv"
    places = (act.call.place for act in save.saves if act.call.place in files)
    folder = os.path.commonpath(list(map(save.final_path, files)))
    call = structs.replace(
        starter.call,
        number=command.number,
        name=command.program,
        role=Role.BESIDE,
        start=command.start,
        end=end.at,
        data_end=end.at,
        place=copied(next(places, None) or max(folder, command.source, key=len)),
        phases={WRITING: end.at - command.start},
        files={copied(path): size for path, size in files.items()},
        sent=() if is_a_second_copy else tuple(files),
        copy_of=next(iter(files)) if is_a_second_copy else None,
        layouts={},
        signature=None,
        changes=[],
        commands=(),
        duplicate_bytes=0,
        synced_bytes=0,
        cpu_s=0.0,
    )
    act = Act(call, starter.rank, starter.log, starter.shift_s)
    was_awaited = any(each.start <= act.end <= each.end for each in save.foreground)
    (save.completions if was_awaited else save.background).append(act)
