"""A loop under Accelerate, which numbers its checkpoints and resumes if it can."""

import os
import time

import common
import torch
from accelerate import Accelerator
from accelerate.utils import ProjectConfiguration

options = common.parser().parse_args()
project = ProjectConfiguration(options.folder, automatic_checkpoint_naming=True)
accelerator = Accelerator(cpu=options.device == "cpu", project_config=project)
model = common.layers(options)
model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters()))
if os.path.isdir(f"{options.folder}/checkpoints"):
    project.iteration = len(os.listdir(f"{options.folder}/checkpoints"))
    with common.timed(options, "load"):
        accelerator.load_state()
for step in range(project.iteration * options.every + 1, options.steps + 1):
    time.sleep(options.step_s)
    batch = torch.ones(4, options.width, device=accelerator.device)
    accelerator.backward(model(batch).square().mean())
    optimizer.step()
    optimizer.zero_grad()
    if step % options.every == 0:
        with common.timed(options, "save", step):
            accelerator.save_state()
