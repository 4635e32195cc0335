"""Verdicts on states that are written out: one letter for each, from step 0 on."""

import gzip
import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import msgspec
import pytest

from ckptbench.commands.drill.job.causes import cause_of
from ckptbench.commands.drill.job.evidence import EVIDENCE_FILE, TrialEvidence
from ckptbench.commands.drill.job.messages import State
from ckptbench.commands.drill.job.restart import Restart
from ckptbench.commands.drill.job.verdict import is_a_loss, judge
from tests.support.jobs import drilled


def state(slot, letter):
    """A capital is a fresh state."""
    sizes = {"weight_bytes": 1, "optimizer_bytes": 2}
    return State(slot=slot, weights=letter, optimizer=letter, has_moments=letter.islower(), **sizes)


@pytest.mark.parametrize(
    ("before", "after", "has_applied", "outcome", "step"),
    [
        pytest.param(["AAAbcdef"], ["AAA"], False, "started-over", 0, id="overflows at first"),
        pytest.param(["AAAAAbcd"], ["Abc"], True, "resumed", 4, id="overflows until the save"),
        pytest.param(["Abcdeefg"], ["eef"], True, "resumed", 4, id="overflows after the save"),
        pytest.param(["Abcdefgh"], ["Aef"], False, "resumed", 4, id="an empty step, then a load"),
        pytest.param(["Abcdef", " Mnopq"], ["Abc", "Mno"], False, "started-over", 0, id="two"),
        pytest.param(["Abcdef", " Mnopq"], ["pq", "ef"], True, "resumed", 4, id="another order"),
        pytest.param(["Abcdef", " Mnopq"], ["ef", "Mx"], True, "wrong-state", None, id="a part"),
    ],
)
def test_the_outcome_of_a_seeded_job(before, after, has_applied, outcome, step):
    earlier = {
        (0, slot): [(at, state(slot, letter)) for at, letter in enumerate(letters) if letter != " "]
        for slot, letters in enumerate(before)
    }
    later = {
        (0, slot): [state(slot, letter) for letter in letters] for slot, letters in enumerate(after)
    }
    history = SimpleNamespace(states=earlier, saves=[SimpleNamespace(step=4)])
    verdict = judge(history, Restart(states=later, has_applied=has_applied))
    assert (verdict.outcome, verdict.step) == (outcome, step)


def test_a_kept_trial_is_judged_again_from_its_stored_history(cli):
    _, [fault] = drilled(
        cli, "habits", "--habit", "in-place", options=("--when", "mid-save"), code=4
    )
    stored = json.loads(Path(fault["evidence"], EVIDENCE_FILE).read_text())
    shutil.rmtree(cli.folder / "target")
    scene = msgspec.convert(stored, TrialEvidence).judged()
    assert (scene.verdict.outcome, cause_of(scene).why) == ("cannot-start", fault["why"])
    assert [each.step for each in scene.before.completed] == [4]


def test_a_background_save_is_not_owed_while_the_next_save_still_waits_for_it():
    """Lightning was killed as it entered the save of step 12, before `last.ckpt` had step 8."""
    stored = gzip.decompress(Path(__file__).with_name("background-history.json.gz").read_bytes())
    scene = msgspec.json.decode(stored, type=TrialEvidence).judged()
    assert [each.step for each in scene.before.saves] == [4, 8, 12]
    assert scene.verdict.step == 4 and not is_a_loss(scene.verdict, scene.before, scene.owed)
