"""Steps that do nothing, and saves of many tensors. It prints its own times and memory."""

import argparse
import json
import os
import statistics
import time

import torch

parser = argparse.ArgumentParser()
parser.add_argument("folder")
parser.add_argument("--steps", type=int, default=10)
parser.add_argument("--saves", type=int, default=0)
parser.add_argument("--tensors", type=int, default=0)
parser.add_argument("--elements", type=int, default=0)
parser.add_argument("--copies", action="store_true", help="save a new copy of the state each time")
options = parser.parse_args()


def resident_mib():
    with open("/proc/self/statm") as file:
        return int(file.read().split()[1]) * os.sysconf("SC_PAGESIZE") / 2**20


def train(steps):
    for _ in range(steps):
        optimizer.step()
        optimizer.zero_grad()


optimizer = torch.optim.SGD([torch.nn.Parameter(torch.ones(1))], lr=0.1)
train(options.steps // 10)
figures = {"early MiB": resident_mib()}
start_s, steps = time.monotonic(), options.steps - options.steps // 10
train(steps)
figures |= {"step µs": 1e6 * (time.monotonic() - start_s) / steps, "MiB": resident_mib()}
state = {f"layer.{n}.weight": torch.ones(options.elements) for n in range(options.tensors)}
os.makedirs(options.folder)
times_s = []
for number in range(options.saves):
    if options.copies:
        state = {name: tensor.clone() for name, tensor in state.items()}
    start_s = time.monotonic()
    torch.save(state, path := f"{options.folder}/{number}.pt")
    times_s.append(time.monotonic() - start_s)
    train(10)
    os.remove(path)
figures |= {"save ms": 1e3 * statistics.median(times_s or [0]), "final MiB": resident_mib()}
print(json.dumps(figures))
