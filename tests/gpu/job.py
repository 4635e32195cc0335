"""A job on a GPU with one habit of such jobs. It saves safely, and restores all of its state."""

import os
import sys
import time
from pathlib import Path

import torch

folder, habit = Path(sys.argv[1]), sys.argv[2]
folder.mkdir(exist_ok=True)
STEPS, EVERY = (40, 10) if habit == "runs-ahead" else (14, 4)
BUSY_CYCLES = 600_000_000
"""At least 0.2 s of work for a GPU whose clock is under 3 GHz."""

torch.manual_seed(0)
layers = (torch.nn.Linear(256, 256, bias=False) for _ in range(2))
model = torch.nn.Sequential(*layers, torch.nn.Dropout(0.1)).cuda()
forward = torch.compile(model) if habit == "compiled" else model
weights = list(model.parameters())
parts = [[each] for each in weights] if habit == "steps-in-backward" else [weights]
optimizers = [
    torch.optim.AdamW(part, fused=habit == "overflows", capturable=habit == "graph")
    for part in parts
]
scaler = torch.amp.GradScaler("cuda", init_scale=256, enabled=habit == "overflows")
batch, step = torch.zeros(4, 256, device="cuda"), 0


def train(factor=1.0):
    with torch.autocast("cuda", enabled=habit == "overflows"):
        loss = forward(batch).float().square().mean() * factor
    scaler.scale(loss).backward()
    if habit != "steps-in-backward":
        scaler.step(optimizers[0])
        scaler.update()
        optimizers[0].zero_grad()


def step_in_backward(parameter):
    [optimizer] = [own for own, [each] in zip(optimizers, parts, strict=True) if each is parameter]
    optimizer.step()
    optimizer.zero_grad()


def captured():
    """Warm up on a side stream first, as torch's manual says."""
    side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        train()
    torch.cuda.current_stream().wait_stream(side)
    with torch.cuda.graph(graph):
        train()
    return graph


def resume(path):
    """Copy into the optimizer's tensors if a graph holds their addresses."""
    state = torch.load(path)
    model.load_state_dict(state["model"])
    scaler.load_state_dict(state["scaler"])
    for optimizer, saved in zip(optimizers, state["optimizers"], strict=True):
        if graph:
            for own, values in zip(optimizer.state.values(), saved["state"].values(), strict=True):
                for name, value in values.items():
                    own[name].copy_(value)
        else:
            optimizer.load_state_dict(saved)
    torch.set_rng_state(state["random"])
    if habit != "forgets-the-generator":
        torch.cuda.set_rng_state(state["cuda random"])
    return state["step"]


def save():
    state = {
        "model": model.state_dict(),
        "optimizers": [each.state_dict() for each in optimizers],
        "scaler": scaler.state_dict(),
        "random": torch.get_rng_state(),
        "cuda random": torch.cuda.get_rng_state(),
        "step": step,
    }
    torch.save(state, folder / "partial")
    os.replace(folder / "partial", folder / f"{step:02}.pt")


for each in weights if habit == "steps-in-backward" else ():
    each.register_post_accumulate_grad_hook(step_in_backward)
graph = captured() if habit == "graph" else None
if newest := max(folder.glob("*.pt"), default=None):
    step = resume(newest)

last_step_done = torch.cuda.Event()
while step < STEPS:
    step += 1
    batch.normal_()
    if habit == "runs-ahead":
        torch.cuda._sleep(BUSY_CYCLES)
        last_step_done.synchronize()
    else:
        time.sleep(0.03)
    if graph:
        graph.replay()
    else:
        train(float("inf") if habit == "overflows" and step in (1, 5, 8) else 1.0)
    last_step_done.record()
    if step % EVERY == 0:
        save()
