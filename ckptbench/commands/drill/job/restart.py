"""The second start of a trial: what the job loaded, and with which state it trained again."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

from ckptbench.commands.drill.job.folder import name_in
from ckptbench.commands.drill.job.history import History
from ckptbench.commands.drill.job.messages import Message, State
from ckptbench.jobs.events import DummySteps
from ckptbench.jobs.resumes import load_s, resume_calls
from ckptbench.probe.call import Role
from ckptbench.probe.stacks import STACKS


@dataclass
class Restart:
    states: dict[tuple[int, int], list[State]] = field(default_factory=lambda: defaultdict(list))
    """By rank and slot, the state before each of its first steps."""
    loaded: list[str] = field(default_factory=list)
    """What it tried to load, by its name in the folder."""
    has_failed_to_load: bool = False
    has_applied: bool = False
    """It put something that it had loaded from the folder into its model or optimizer."""
    load_s: float | None = None
    first_step_end_s: float | None = None
    error: str | None = None
    """Why it did not train."""


def restart_of(history: History, before: History, error: str | None) -> Restart:
    restart = Restart(error=error)
    for message in _messages(history):
        if any(isinstance(event, DummySteps) for event in message.events):
            for key in [key for key in restart.states if key[0] == message.rank]:
                del restart.states[key]
        if message.kind == "step":
            for state in message.states:
                restart.states[message.rank, state.slot].append(state)
        elif message.kind == "stepped" and message.step == 1:
            restart.first_step_end_s = message.at_s
        elif message.role in (Role.LOAD, Role.APPLY):
            _note_load(restart, message, name_in(history.folder, message.place))
    places = [f"{history.folder}/{name}" for each in before.saves for name in each.files]
    ranks = [acts for attempt in history.attempts for acts in resume_calls(attempt, places)]
    if restart.loaded:
        restart.load_s = max(map(load_s, ranks), default=None)
    return restart


def _messages(history: History) -> Iterator[Message]:
    return (entry for entry in history.entries if isinstance(entry, Message))


def _note_load(restart: Restart, message: Message, name: str | None) -> None:
    if message.kind == "enter":
        if name and name not in restart.loaded:
            restart.loaded.append(name)
    elif message.has_failed and name is not None:
        restart.has_failed_to_load = True
    elif restart.loaded and not message.has_failed and not (message.place and name is None):
        restart.has_applied |= message.role is Role.APPLY or STACKS[message.stack].loads_in_place
