"""Line a restart's steps up with those that the interrupted run made after its checkpoint."""

from dataclasses import dataclass, field
from typing import NamedTuple

from ckptbench.commands.drill.job.history import History
from ckptbench.commands.drill.job.messages import Message, State, StepInputs
from ckptbench.jobs.events import DummySteps


@dataclass(eq=False)
class Turn:
    """One step of one optimizer. A job with several optimizers has several in each of its steps."""

    steps_done: int
    start: State
    inputs: StepInputs
    results: list[State] = field(default_factory=list)
    """The states of all of its rank's optimizers, if a training step ended with it."""


class Pair(NamedTuple):
    step: int
    """The training step, as the interrupted run counted."""
    before: Turn
    after: Turn


@dataclass
class Lineup:
    rank: int
    reference: list[Turn]
    """All turns of the interrupted run."""
    first: int
    """The place in those of the one that the restart should begin with."""
    resumed: list[Turn]
    step: int
    """That of the checkpoint."""
    weights_step: int | None = None
    """It is set if the checkpoint has the weights of this later step."""

    @property
    def pairs(self) -> list[Pair]:
        pairs, step = [], self.step
        for before, after in zip(self.reference[self.first :], self.resumed, strict=False):
            step += after.start.slot == self.resumed[0].start.slot
            pairs.append(Pair(step, before, after))
        return pairs


def turns_of(history: History, rank: int) -> list[Turn]:
    turns: list[Turn] = []
    for message in (each for each in history.entries if isinstance(each, Message)):
        if message.rank != rank:
            continue
        if any(isinstance(event, DummySteps) for event in message.events):
            turns.clear()
        if message.kind == "step" and message.states and message.inputs:
            turns.append(Turn(message.step, message.states[0], message.inputs))
        elif message.kind == "stepped" and turns:
            turns[-1].results = message.states
    return turns


def line_up(before: History, after: History, rank: int, step: int) -> Lineup | None:
    """`step` is the one whose weights the job came back with. Gives `None` if none followed."""
    reference, resumed = turns_of(before, rank), turns_of(after, rank)
    nearby = [at for at, turn in enumerate(reference) if turn.steps_done in (step, step + 1)]
    for skipped, turn in enumerate(resumed):  # It may have warmed up before it loaded.
        alike = [at for at in nearby if reference[at].start.sums == turn.start.sums]
        if alike:
            first = next((at for at in alike if reference[at].inputs.follows_a_save), alike[0])
            return _from_its_capture(
                Lineup(rank, reference, first, resumed[skipped:], step), before
            )
    return None


def _from_its_capture(lineup: Lineup, before: History) -> Lineup:
    """A thread that saves live tensors stores later weights than those of its `state_dict` call."""
    reference = lineup.reference
    is_in_background = any(each.in_background for each in before.saves)
    captures = [at for at in range(lineup.first + 1) if reference[at].inputs.follows_a_save]
    step = reference[captures[-1]].steps_done if captures else 0
    saves_since = sum(step <= each.step <= lineup.step for each in before.saves)
    if is_in_background and 0 < step < lineup.step and saves_since == 1:
        return Lineup(lineup.rank, reference, captures[-1], lineup.resumed, step, lineup.step)
    return lineup


def begin_alike(one: History, other: History) -> bool:
    """Tell whether two first starts of a job trained on the same first batches."""
    firsts = [[turn.inputs.batches for turn in turns_of(each, 0)[:2]] for each in (one, other)]
    return any(firsts[0]) and firsts[0] == firsts[1]
