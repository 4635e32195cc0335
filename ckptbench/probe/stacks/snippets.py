"""The code that the advice for several stacks has in common. It runs on Python 3.8."""

from .advice import Code

SYNC = """
import os

def sync(*paths):
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        os.fsync(descriptor)
        os.close(descriptor)
"""
_TOGETHER = '''
import os
import torch.distributed as dist

def wait_for_all_ranks():
    if dist.is_initialized():
        dist.barrier()

def sync_together(path):
    """Every rank calls this. One on each host syncs, which covers all writes of that host."""
    wait_for_all_ranks()
    if os.environ.get("LOCAL_RANK", os.environ.get("SLURM_LOCALID", "0")) == "0":
        sync(*path.rglob("*"), path, path.parent)
    wait_for_all_ranks()
'''
SYNC_TOGETHER: Code = (SYNC, _TOGETHER)

REPLACE_TEXT = """
def replace_text(path, text):
    temporary = path.with_name(f".{path.name}.partial")
    temporary.write_text(text)
    sync(temporary)
    temporary.replace(path)
    sync(path.parent)
"""

_PUBLISH = """
import shutil

def discard(path):
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)

def publish(temporary, path):
    replaced = path.with_name(f"{path.stem}-being-replaced{path.suffix}")
    if path.is_dir():  # No rename can replace a folder.
        discard(replaced)
        path.rename(replaced)
    temporary.replace(path)
    sync(path.parent)
    if replaced.is_dir():
        discard(replaced.rename(temporary))
"""
_DURABLE = '''
from contextlib import contextmanager
from pathlib import Path

@contextmanager
def durable(path):
    """Yield a name for a new file or folder, which becomes `path` once it is synced."""
    path = Path(path)
    temporary = path.with_name(f".{path.name}.partial")
    path.parent.mkdir(parents=True, exist_ok=True)
    discard(temporary)
    yield temporary
    sync(*temporary.rglob("*"), temporary)
    publish(temporary, path)
'''
DURABLE: Code = (SYNC, _PUBLISH, _DURABLE)

_DURABLE_TOGETHER = '''
import torch.distributed as dist
from contextlib import contextmanager
from pathlib import Path

@contextmanager
def durable_together(path):
    """Yield a name that all ranks write to, which becomes `path` once it is synced."""
    path = Path(path)
    temporary = path.with_name(f".{path.name}.partial")
    is_rank_0 = not dist.is_initialized() or dist.get_rank() == 0
    if is_rank_0:
        path.parent.mkdir(parents=True, exist_ok=True)
        discard(temporary)
    wait_for_all_ranks()
    yield temporary
    sync_together(temporary)
    if is_rank_0:
        publish(temporary, path)
    wait_for_all_ranks()
'''
DURABLE_TOGETHER: Code = (*SYNC_TOGETHER, _PUBLISH, _DURABLE_TOGETHER)

_COMMIT = '''
import torch.distributed as dist
from pathlib import Path

def partial(path):
    return str(Path(path).with_name(f".{Path(path).name}.partial"))

def commit(path):
    """Sync what all ranks have saved to `partial(path)`, and then rename it to `path`."""
    sync_together(Path(partial(path)))
    if not dist.is_initialized() or dist.get_rank() == 0:
        publish(Path(partial(path)), Path(path))
    wait_for_all_ranks()
'''
COMMIT: Code = (*SYNC_TOGETHER, _PUBLISH, _COMMIT)

NEWEST = '''
import fsspec
import re

def newest_checkpoint(folder, pattern):
    """Find the match of a glob with the highest numbers, and give its name in the folder."""
    storage, root = fsspec.core.url_to_fs(str(folder))
    found = [path[len(root) :].strip("/") for path in storage.glob(f"{root}/{pattern}")]
    names = [path.split("/")[0] for path in found if not path.startswith(".")]
    names.sort(key=lambda name: [int(number) for number in re.findall(r"\\d+", name)])
    return f"{folder}/{names[-1]}" if names else None
'''


def resume_from_newest(pattern: str) -> Code:
    use = f"""
if path := newest_checkpoint(folder, "{pattern}"):  # with your own pattern for step-*
    ...  # Load from `path`.
"""
    return NEWEST, use


SNAPSHOT = '''
import torch
from copy import deepcopy
from torch.utils._pytree import tree_flatten

snapshot_buffers = {}

def snapshot(state):
    """Copy a state, with its tensors in host memory that the next snapshot reuses."""
    spare, copies = dict(snapshot_buffers), {}
    snapshot_buffers.clear()
    for number, leaf in enumerate(tree_flatten(state)[0]):
        if type(leaf) is torch.Tensor and not leaf.is_sparse:
            key = number, leaf.shape, leaf.dtype
            if key not in spare:
                spare[key] = torch.empty_like(leaf, device="cpu", pin_memory=leaf.is_cuda)
            snapshot_buffers[key] = copies[id(leaf)] = spare[key].copy_(leaf.detach())
    return deepcopy(state, copies)
'''
SNAPSHOT_PRICE = "Each rank that saves holds a copy of its state in host memory."

FINISH_SAVE = """
pending_saves = []

def finish_save():
    while pending_saves:
        future, afterwards = pending_saves.pop()
        future.result()
        afterwards()
"""
AFTER_THE_LAST_STEP = "finish_save()  # after the last step"
AFTERWARDS = (
    "Move the code that follows a save, such as deleting older checkpoints, into `afterwards`, "
    "which runs only once that save is complete."
)
AT_THE_NEXT_SAVE = (
    f"{AFTERWARDS} It runs when the next save starts. If it writes a file such as `latest`, that "
    "file therefore lags by one checkpoint."
)

SEED_STEP = '''
import random
import numpy
import torch
import torch.distributed as dist

def seed_step(step, run_seed=0):
    """Give each step and rank its own random numbers, which a resume gets again."""
    rank = dist.get_rank() if dist.is_initialized() else 0
    random.seed(f"{run_seed} {rank} {step}")
    numpy.random.seed(random.getrandbits(32))
    torch.manual_seed(random.getrandbits(63))
'''
