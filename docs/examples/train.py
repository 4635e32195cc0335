"""The tutorial's training job. It has two common checkpoint mistakes, on purpose."""

import argparse
import time
from pathlib import Path

import torch
from torch import nn

parser = argparse.ArgumentParser()
parser.add_argument("--output", type=Path, default="checkpoints")
parser.add_argument("--steps", type=int, default=40)
args = parser.parse_args()
args.output.mkdir(parents=True, exist_ok=True)

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(512, 1024), nn.ReLU(), nn.Linear(1024, 512))
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, start_factor=0.1, total_iters=30)


def checkpoints():
    return sorted(args.output.glob("step-*.pt"))


def save(step):
    state = {"step": step, "model": model.state_dict(), "optimizer": optimizer.state_dict()}
    torch.save(state, args.output / f"step-{step:04}.pt")
    for old in checkpoints()[:-2]:
        old.unlink()


def resume():
    if not checkpoints():
        return 0
    state = torch.load(checkpoints()[-1])
    model.load_state_dict(state["model"])
    optimizer.load_state_dict(state["optimizer"])
    return state["step"]


for step in range(resume() + 1, args.steps + 1):
    batch = torch.randn(32, 512, generator=torch.Generator().manual_seed(step))
    nn.functional.mse_loss(model(batch), batch).backward()
    optimizer.step()
    optimizer.zero_grad()
    scheduler.step()
    time.sleep(0.05)  # A real step takes longer.
    if step % 5 == 0:
        save(step)
