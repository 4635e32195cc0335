"""What the jobs share: ranks, and a training whose weights are known for every step.

With a constant gradient g and SGD at a rate and momentum of 1, step n leaves -g n (n + 1) / 2. Each
forward pass checks that, so a wrong weight or a wrong momentum ends the job on that rank.
"""

import os
import re
import signal
import socket
import sys
from pathlib import Path

import fsspec
import torch
import torch.distributed as dist

EVERY = 4
SHAPE = 128, 512
DEVICE = "cuda" if "cuda" in sys.argv else "cpu"


class Job:
    """Its arguments are a folder, the last step, and words for its habits."""

    def __init__(self):
        self.folder, steps, *self.habits = sys.argv[1:]
        self.steps, self.rank = int(steps), int(os.environ.get("RANK", 0))
        self.storage, self.root = fsspec.core.url_to_fs(self.folder, use_listings_cache=False)
        if "://" not in self.folder:
            os.makedirs(self.folder, exist_ok=True)

    def __contains__(self, habit):
        return habit in self.habits

    def saved(self, pattern="step-*"):
        """List the steps whose checkpoints match."""
        paths = self.storage.glob(f"{self.root}/{pattern}")
        return sorted(int(re.findall(r"step-(\d+)", path)[-1]) for path in paths)

    def delete_before(self, step):
        if self.rank == 0:
            for older in (each for each in self.saved() if each < step):
                self.storage.rm(f"{self.root}/step-{older}", recursive=True)

    def sync_if_careful(self, folder):
        for path in Path(folder).glob("*") if "careful" in self and self.rank == 0 else ():
            with path.open("rb") as file:
                os.fsync(file.fileno())

    def tell_start(self, step):
        print(f"rank {self.rank} starts after step {step}\n", end="", flush=True)


class Model(torch.nn.Module):
    def __init__(self, own=0):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(SHAPE, device=DEVICE))
        positions = torch.arange(self.weight.numel(), device=DEVICE).reshape(SHAPE)
        self.gradient = positions % 7 + 1.0 + own

    def forward(self, steps_done):
        expected = -self.gradient * (steps_done * (steps_done + 1) // 2)
        assert torch.equal(self.weight, expected), f"wrong weights after step {steps_done}"
        return (self.weight * self.gradient).sum()


def sgd(parameters):
    return torch.optim.SGD(parameters, lr=1, momentum=1)


def train(job, model, optimizer, start, save, after_step=lambda step: None):
    job.tell_start(start)
    for step in range(start + 1, job.steps + 1):
        model(step - 1).backward()
        barrier()
        optimizer.step()
        optimizer.zero_grad()
        if step % EVERY == 0:
            save(step)
        after_step(step)


def barrier():
    if dist.is_initialized():
        dist.barrier()


def launch(main, joins=True):
    """Fork the ranks, which saves each of them the imports. `two-hosts` makes both local rank 0."""
    if "one-rank" in sys.argv:
        return main()
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    ranks = set()
    for rank in "01":
        if pid := os.fork():
            ranks.add(pid)
            continue
        local, count = ("0", "1") if "two-hosts" in sys.argv else (rank, "2")
        os.environ.update(RANK=rank, WORLD_SIZE="2", LOCAL_RANK=local, LOCAL_WORLD_SIZE=count)
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
        if joins:
            dist.init_process_group("gloo")
        main()
        barrier()
        return dist.destroy_process_group() if dist.is_initialized() else None
    while ranks:
        pid, status = os.wait()
        ranks.discard(pid)
        if status:
            for other in ranks:
                os.kill(other, signal.SIGKILL)
            sys.exit(1)
    return None
