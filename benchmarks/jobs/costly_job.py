"""A loop that saves safely and resumes, with one costly habit, or with that habit and its fix."""

import copy
import os
import time
from datetime import timedelta
from pathlib import Path

import common
import psutil
import torch
import torch.distributed as dist

HABITS = ("sound", "leak", "history", "views", "frozen", "average", "skips", "base")
HABITS += ("slower", "impatient", "renames-early")
parser = common.parser()
parser.add_argument("habit", choices=HABITS)
parser.add_argument("--fixed", action="store_true", help="follow the advice that record prints")
parser.add_argument("--die-at", type=int)
parser.set_defaults(steps=20, every=2, width=1024, layers=1, step_s=0.02)
options = parser.parse_args()
folder, habit, rank = Path(options.folder), options.habit, common.rank()
is_faulty = not options.fixed
folder.mkdir(exist_ok=True)
if "RANK" in os.environ:
    dist.init_process_group("gloo", timeout=timedelta(seconds=20 if is_faulty else 60))

model = torch.nn.ModuleDict({"head": common.layers(options)})
if habit == "frozen":
    model["base"] = torch.nn.Linear(2500, 2500).requires_grad_(False)
if habit == "average":
    model["average"] = copy.deepcopy(model["head"]).requires_grad_(False)
if habit == "views":
    model["head"][0].weight.data = torch.randn(4, options.width, options.width)[0]
optimizer = torch.optim.SGD(model["head"].parameters(), lr=0.01, momentum=0.9)
kept, history, first = [], [], 0


class Slow:
    """It takes as long to unpickle as a large base model takes to read."""

    def __reduce__(self):
        return time.sleep, (6,)


def weights():
    state = model.state_dict()
    if habit == "frozen" and not is_faulty:
        return {name: state[name] for name, each in model.named_parameters() if each.requires_grad}
    if habit == "views" and not is_faulty:
        return {name: tensor.clone() for name, tensor in state.items()}
    return state


def sync(path):
    descriptor = os.open(path, os.O_RDONLY)
    os.fsync(descriptor)
    os.close(descriptor)


class Pause:
    def __init__(self, seconds):
        self.seconds = seconds

    def __reduce__(self):
        time.sleep(self.seconds)
        return int, ()


def pause_s(step):
    if habit == "slower":
        return step * 0.03
    if habit == "impatient":
        return 11 * (step == options.every)
    return 1.0 * (habit == "renames-early" and rank == 1)


def save(step):
    state = {"model": weights(), "optimizer": optimizer.state_dict(), "step": step}
    state |= {"history": history if is_faulty else [], "pause": Pause(pause_s(step))}
    if habit == "leak":
        state = copy.deepcopy(state)
        kept.append(state if is_faulty else None)
    (folder / "partial").mkdir(exist_ok=True)
    with open(folder / "partial" / f"rank-{rank}.pt", "wb") as file:
        if dist.is_initialized():
            dist.barrier()
        torch.save(state, file)
        file.flush()
        os.fsync(file.fileno())
    if dist.is_initialized() and not (habit == "renames-early" and is_faulty):
        dist.barrier()
    if not rank:
        os.rename(folder / "partial", folder / f"step-{step:04}")
        sync(folder)
    if dist.is_initialized():
        dist.barrier()


if habit == "base" and not folder.with_name("base.bin").exists():
    torch.save({"slow": Slow()}, folder.with_name("base.bin"))
if saved := sorted(folder.glob("step-*")):
    if habit == "base":
        torch.load(folder.with_name("base.bin"), weights_only=False)
    state = torch.load(saved[-1] / f"rank-{rank}.pt", weights_only=False)
    model.load_state_dict(state["model"], strict=is_faulty)
    optimizer.load_state_dict(state["optimizer"])
    first = state["step"]
    time.sleep(4 * (habit == "skips" and is_faulty))
for step in range(first + 1, first + options.steps + 1):
    time.sleep(options.step_s)
    model["head"](torch.ones(4, options.width)).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
    if step == first + 1 and options.timer:
        age_s = time.clock_gettime(time.CLOCK_BOOTTIME) - (
            psutil.Process().create_time() - psutil.boot_time()
        )
        Path(options.timer).write_text(str(age_s))
    if habit == "history":
        history.append(bytes([step]) * 2**17)
    if step % options.every == 0:
        save(step)
    if step == options.die_at:
        raise SystemExit(1)
