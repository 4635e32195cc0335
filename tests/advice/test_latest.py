"""The fix for a torn newest checkpoint is a line of the launch script. The job stays as it is."""

import json
import re
import shlex
import sys
from pathlib import Path

import pytest

from tests.advice.running import ENV

JOBS = {
    "trainer": """
import argparse, os
import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments
from transformers.trainer_utils import get_last_checkpoint

rows = [{"input_ids": row, "labels": row} for row in torch.randint(500, (64, 8))]
model = GPT2LMHeadModel(GPT2Config(vocab_size=500, n_embd=64, n_layer=1, n_head=2))
settings = TrainingArguments(given.folder, max_steps=20, save_steps=4, use_cpu=True, report_to=[])
resume = given.resume or get_last_checkpoint(given.folder)
Trainer(model, settings, train_dataset=rows).train(resume_from_checkpoint=resume)
""",
    "dcp": """
import glob, torch, torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

torch.manual_seed(0)
model = torch.nn.Linear(256, 256)
optimizer, done = torch.optim.AdamW(model.parameters()), 0

def state():
    return dict(zip(("model_state_dict", "optim_state_dict"), get_state_dict(model, optimizer)))

if resume := given.resume or max(glob.glob(f"{given.folder}/step-*"), default=None):
    dcp.load(loaded := state(), checkpoint_id=resume)
    set_state_dict(model, optimizer, **loaded)
    done = int(resume[-2:])
for step in range(done + 1, 21):
    optimizer.zero_grad()
    model(torch.full((4, 256), step / 9)).square().mean().backward()
    optimizer.step()
    if step % 4 == 0:
        dcp.save(state(), checkpoint_id=f"{given.folder}/step-{step:02}")
""",
}
OPTIONS = """
import argparse
parser = argparse.ArgumentParser()
parser.add_argument("folder")
parser.add_argument("--resume")
given = parser.parse_args()
"""


@pytest.mark.thorough
@pytest.mark.parametrize("stack", ["dcp", "trainer"])
def test_the_printed_line_makes_a_job_pass_its_kills(cli, stack):
    (cli.folder / "job.py").write_text(OPTIONS + JOBS[stack])
    command = f"{shlex.quote(sys.executable)} job.py {{folder}}"

    def drill(script, when, code):
        env = ENV | {"PATH": f"{Path(sys.executable).parent}:/usr/bin:/bin"}
        options = ("--target", "target", "--when", when, "--json", "--no-save")
        done = cli("drill", *options, "--", "sh", "-c", script, env=env, code=code)
        return json.loads(done.stdout)["cases"][0]["drill"]["faults"][0]

    fault = drill(command, "mid-save", code=4)
    assert fault["outcome"] == "cannot-start"
    line = re.search("`(resume=.*?)`", fault["cure"])[1]
    script = line.replace("FOLDER", "{folder}").replace("COMMAND", command)
    for when in ("mid-save", "before-commit"):
        assert drill(script, when, code=0)["resumed_from_step"] == 4
