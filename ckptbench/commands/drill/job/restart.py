"""The second start of a trial: see what the job loads, and with which state it trains again."""

from collections import defaultdict
from dataclasses import dataclass, field

from ckptbench.commands.drill.job.messages import Message, State
from ckptbench.commands.drill.job.watch import HungError, Watch
from ckptbench.probe.call import Role

STEPS_AGAIN = 3


@dataclass
class Restart:
    states: dict[tuple[int, int], list[State]] = field(default_factory=lambda: defaultdict(list))
    """By rank and slot, the state before each of its first steps."""
    loaded: list[str] = field(default_factory=list)
    """What it tried to load, by its name in the folder."""
    has_applied: bool = False
    """It put something that it had loaded from the folder into its model or optimizer."""
    load_s: float | None = None
    first_step_s: float | None = None
    error: str | None = None
    """Why it did not train."""
    is_finished: bool = False
    """It ended well with no step, as it does when its last checkpoint was at its last step."""


def watch_restart(watch: Watch) -> Restart:
    observer = _Observer(watch)
    restart = observer.restart
    try:
        for waiting, _ in filter(None, watch.listen()):
            observer.note(waiting.message)
            if observer.has_seen_enough(waiting.message) and watch.is_safe_to_strike():
                return restart
            waiting.answer()
    except HungError as error:
        restart.error = str(error)
        return restart
    if watch.start.exit_code:
        restart.error = watch.last_error()
    elif not watch.history.steps:
        restart.is_finished, restart.error = restart.has_applied, "it ends with no step"
    return restart


class _Observer:
    def __init__(self, watch: Watch) -> None:
        self._watch, self.restart = watch, Restart()
        self._load_starts_s: dict[tuple[int, int], float] = {}
        self._loads_s: dict[int, float] = defaultdict(float)
        self._steps: dict[int, int] = {}

    def note(self, message: Message) -> None:
        restart = self.restart
        if message.kind == "step":
            for state in message.states:
                restart.states[message.rank, state.slot].append(state)
        elif message.kind == "stepped":
            self._steps[message.rank] = message.step
            if message.step == 1:
                restart.first_step_s = message.at_s - self._watch.start.began_s
        elif message.kind == "dummy-steps":
            self._steps[message.rank] = 0
            for key in [key for key in restart.states if key[0] == message.rank]:
                del restart.states[key]
        elif message.role in (Role.LOAD, Role.APPLY):
            self._note_load(message)

    def has_seen_enough(self, message: Message) -> bool:
        """A few steps will do. It must not save again, since its folder may be evidence."""
        ranks = self._watch.history.pids
        least_steps = min((self._steps.get(rank, 0) for rank in ranks), default=0)
        is_here = self._watch.folder.name_of(message.place) is not None
        is_saving = message.kind == "enter" and message.saves and is_here
        return least_steps >= STEPS_AGAIN or (least_steps > 0 and is_saving)

    def _note_load(self, message: Message) -> None:
        restart, name = self.restart, self._watch.folder.name_of(message.place)
        if message.kind == "enter":
            if name and name not in restart.loaded:
                restart.loaded.append(name)
            if message.is_outermost:
                self._load_starts_s[message.call_key] = message.at_s
            return
        start_s = self._load_starts_s.pop(message.call_key, None) if message.is_outermost else None
        if not restart.loaded or (message.place and name is None):
            return
        is_applied = message.role is Role.APPLY or message.stack == "dcp"
        restart.has_applied |= is_applied and not message.has_failed
        if start_s is not None:
            self._loads_s[message.rank] += message.at_s - start_s
            restart.load_s = max(self._loads_s.values())
