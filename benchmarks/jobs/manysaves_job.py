"""A tiny model that saves every few steps, and keeps its two newest checkpoints."""

import os
import sys

import torch

folder, saves = sys.argv[1], int(sys.argv[2])
model = torch.nn.Linear(64, 64)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
os.makedirs(folder, exist_ok=True)
for number in range(saves):
    for _ in range(3):
        optimizer.step()
    torch.save(model.state_dict(), f"{folder}/partial")
    os.rename(f"{folder}/partial", f"{folder}/step-{number}.pt")
    if number > 1:
        os.unlink(f"{folder}/step-{number - 2}.pt")
