"""What the jobs that train with dropout on shuffled data share. Each ends by printing a digest."""

import hashlib
import os

import torch

STEPS, EVERY, WIDTH = 14, 4, 128


def network():
    torch.manual_seed(0)
    layers = torch.nn.Linear(WIDTH, WIDTH), torch.nn.Dropout(), torch.nn.Linear(WIDTH, WIDTH)
    return torch.nn.Sequential(*layers)


def samples():
    """An epoch has ten steps on each rank, so one ends just after the resume."""
    count = 40 * int(os.environ.get("WORLD_SIZE", 1))
    return torch.randn(count, WIDTH, generator=torch.Generator().manual_seed(1))


def warm_up(optimizer):
    return torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: (step + 1) / 20)


def die_if_asked(step):
    if step == int(os.environ.get("DIE_AT", 0)):
        os._exit(9)


def tell(model):
    tensors = (getattr(each, "_local_tensor", each).detach() for each in model.parameters())
    if os.environ.get("RANK", "0") == "0":
        print("final", hashlib.sha256(b"".join(t.numpy().tobytes() for t in tensors)).hexdigest())
