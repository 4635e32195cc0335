"""Each fix that `record` or `drill` can print is pasted into a job that needs it."""

import json
import sys
from typing import NamedTuple

import pytest

from ckptbench.jobs import advice as catalog
from ckptbench.probe.stacks import STACKS
from ckptbench.probe.stacks.advice import DIVERGENCE, Problem, Setup
from tests.advice.running import IN_FULL, assert_passes_the_drill, reaching, written
from tests.support.jobs import recorded

BY_HAND = {
    "delete older checkpoints only after": ("deletes-first", None),
    "delete the older checkpoint only after": ("deletes-first", None),
    "`optimizer.state_dict()` too": ("no-optimizer", None),
    "both results of `get_state_dict`": ("no-optimizer", None),
    "load all of the state on every rank": ("loads-on-rank-0", None),
    "save on rank 0 alone": ("same-file", "rank-0"),
    "a `checkpoint_id` of its own": ("one-folder", None),
    "put the rank into the key": ("one-key", None),
    'take "writer" out': ("writer", None),
    'turn "use_node_local_storage" off': ("on-each-node", None),
    "`resume=$(ckptbench verify --latest": ("test_latest.py has this one", None),
    "by listing the folder": ("the drill's test of retention has this one", None),
    "call `load_checkpoint` on the same folder": ("no-resume", None),
}
"""For the words of a fix that no code can stand for, the habit that goes and the one that comes."""


class Faulty(NamedTuple):
    script: str
    habits: str
    traits: str
    """Those that decide its fixes, as its source shows them."""
    moments: str
    spared: tuple[Problem, ...] = ()
    """The problems that it cannot have."""

    @property
    def stack(self):
        return {"plain": "torch", "fabric": "lightning"}.get(self.script, self.script)

    @property
    def fixes(self):
        setup = Setup(self.stack, frozenset(self.traits.split()))
        problems = [each for each in Problem if each not in (*self.spared, *DIVERGENCE)]
        return [fix for each in problems for fix in catalog.fixes_for(each, setup)]


ALL_FAULTS = "deletes-first no-resume no-optimizer"
NOT_TWICE = (Problem.WRITES_TWICE, Problem.SAME_FILE)
LIGHTNING = "lightning.trainer lightning.save_last"
FAULTY = {
    "plain": Faulty(
        "plain", f"one-rank twice {ALL_FAULTS}", "", "mid-save after-save", (Problem.SAME_FILE,)
    ),
    "plain on two ranks": Faulty(
        "plain", f"loads-on-rank-0 {ALL_FAULTS}", "several_writers", "after-save", NOT_TWICE
    ),
    "plain in a bucket": Faulty(
        "plain", f"same-file {ALL_FAULTS}", "in_bucket several_writers", "mid-save"
    ),
    "dcp": Faulty(
        "dcp",
        "unsynced one-folder one-key deletes-first no-optimizer loads-on-rank-0",
        "dcp.own_writer",
        "mid-save after-save",
    ),
    "dcp in the background": Faulty(
        "dcp", "background own-group deletes-first", "in_background", "background after-save"
    ),
    "trainer": Faulty(
        "trainer",
        "two-hosts no-optimizer",
        "trainer.keeps_too_few trainer.only_model trainer.on_each_node",
        "after-save",
    ),
    "trainer with a best model": Faulty(
        "trainer", "one-rank best", "trainer.keeps_too_few trainer.keeps_best", "before-commit"
    ),
    "lightning": Faulty(
        "lightning",
        "no-last no-resume no-optimizer",
        "lightning.trainer lightning.weights_only",
        "after-save",
    ),
    "lightning with a link in the background": Faulty(
        "lightning",
        "one-rank link background",
        "lightning.trainer lightning.save_last_link lightning.async_io",
        "delete",
    ),
    "lightning in a bucket": Faulty(
        "lightning",
        "one-rank background no-resume",
        f"{LIGHTNING} lightning.async_io in_bucket",
        "delete",
    ),
    **{
        f"lightning under {strategy}": Faulty(
            "lightning", strategy, f"{LIGHTNING} lightning.own_save", when
        )
        for strategy, when in (
            ("deepspeed", "after-save"),
            ("fsdp", "after-save"),
            ("model-parallel", "delete"),
        )
    },
    "fabric": Faulty("fabric", "", "", "after-save"),
    "accelerate": Faulty("accelerate", "", "accelerate.automatic_naming", "after-save"),
    "deepspeed": Faulty(
        "deepspeed",
        "writer on-each-node no-resume",
        "deepspeed.writer deepspeed.on_each_node",
        "after-save",
    ),
    "megatron": Faulty("megatron", "", "", "after-save"),
    "megatron in the background": Faulty(
        "megatron", "background deletes-first", "in_background", "after-save"
    ),
}
OLD_NAME = {
    name.replace("lightning", "pytorch_lightning"): job._replace(
        traits=f"{job.traits} lightning.old_name"
    )
    for name, job in FAULTY.items()
    if job.script == "lightning" and job.habits not in ("deepspeed", "fsdp")
}
FAULTY |= OLD_NAME
APART = {"ray-train", "torchtitan", "torchsnapshot", "torch-checkpointing"}
"""`test_libraries.py` and `test_ray_train.py` try the advice for these."""


def test_every_fix_has_a_job_and_can_be_applied():
    tried = {fix.sentence for job in FAULTY.values() for fix in job.fixes}
    for fix in (fix for name in STACKS.keys() - APART for fix in catalog.advice_of(name).fixes):
        if set(fix.problems) <= set(DIVERGENCE):  # test_same_run.py has those.
            continue
        assert fix.sentence in tried
        assert fix.code or any(words in fix.sentence for words in BY_HAND), fix.sentence


def habits_after(habits, sentences):
    changes = dict(change for words, change in BY_HAND.items() if words in " ".join(sentences))
    return list(filter(None, (changes.get(habit, habit) for habit in habits.split())))


DRILLED = [name for name in FAULTY if IN_FULL or name not in OLD_NAME or "link" in name]


@pytest.mark.thorough
@pytest.mark.parametrize("name", DRILLED)
def test_a_job_with_all_its_fixes_passes_the_drill(cli, request, name):
    faulty = FAULTY[name]
    s3 = request.getfixturevalue("s3") if "in_bucket" in faulty.traits else None
    package = "pytorch_lightning" if name in OLD_NAME else "lightning.pytorch"
    job, place = written(cli.folder, faulty.script, package=package), s3.place if s3 else "out"
    command = (sys.executable, job, f"{place}/first", 9, *faulty.habits.split())
    assert_recorded_as_declared(recorded(cli, *command, env=reaching(s3))[1], faulty)

    sentences = [fix.sentence for fix in faulty.fixes]
    lines = catalog.code_for(faulty.stack, sentences)
    job = written(cli.folder, faulty.script, lines, package=package)
    habits = habits_after(faulty.habits, sentences)
    assert_passes_the_drill(cli, job, habits, faulty.moments.split(), s3)


def assert_recorded_as_declared(case, faulty):
    assert case["config"]["engine"] == faulty.stack
    assert not any(warning["code"] == "partly-recorded" for warning in case["warnings"])
    fixes = catalog.advice_of(faulty.stack).fixes
    deciding = {trait for fix in fixes for trait in (*fix.needs.has, *fix.needs.lacks)}
    noted = {trait for trait in faulty.traits.split() if "." in trait}
    assert case["job"]["traits"].keys() & deciding == noted
    findings = json.dumps(case["warnings"]).replace('\\"', '"')
    printed = {fix.sentence for fix in fixes if fix.sentence in findings}
    assert printed <= {fix.sentence for fix in faulty.fixes}
