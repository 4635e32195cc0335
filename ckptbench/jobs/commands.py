"""Add to each save the commands that copied it to another place, such as `aws s3 cp`."""

import os
from bisect import bisect_right
from collections.abc import Collection, Sequence

from msgspec import structs

from ckptbench.jobs.attempts import Act, Attempt
from ckptbench.jobs.events import Command, CommandEnd
from ckptbench.jobs.saves import SaveCalls
from ckptbench.probe.call import WRITING, Role
from ckptbench.probe.pagecache import Mount
from ckptbench.probe.places import is_url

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


def _is_final(command: Command, starter: Act, save: SaveCalls, files: Collection[str]) -> bool:
    """A second copy on the same disk, or in memory, is not where the checkpoint lives."""
    deleted = {path for act in save.acts for _, path, new_path in act.call.changes if not new_path}
    if command.moves or is_url(command.destination) or deleted >= set(map(save.final_path, files)):
        return True
    own = {Mount(*look.mount) for act in save.saves for look in act.looks}
    there = [Mount(*look.mount) for look in starter.log.looks.get(command.number, [])]
    return any(mount not in own and not mount.is_memory for mount in there)


def _add(save: SaveCalls, starter: Act, command: Command, files: dict[str, int]) -> None:
    """A command that succeeded counts as one more call of the save."""
    end = starter.log.command_ends.get(command.number)
    save.commands.append((command, end))
    if not (end and has_arrived(command, end) and _is_final(command, starter, save, files)):
        return
    # `os.system` tells of its command's end only after its own.
    end_at = min(end.at, starter.call.end) if starter.call.name == "os.system" else end.at

    def copied(path: str) -> str:
        return command.destination + save.final_path(path).removeprefix(command.source)

    places = (act.call.place for act in save.saves if act.call.place in files)
    folder = os.path.commonpath(list(map(save.final_path, files)))
    call = structs.replace(
        starter.call,
        number=command.number,
        name=command.program,
        role=Role.BESIDE,
        start=command.start,
        end=end_at,
        data_end=end_at,
        place=copied(next(places, None) or max(folder, command.source, key=len)),
        phases={WRITING: end_at - command.start},
        files={copied(path): size for path, size in files.items()},
        sent=tuple(files),
        copy_of=None,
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
