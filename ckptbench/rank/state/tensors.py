"""A rank's shards as ordinary torch tensors, and the little state that is no tensor."""

import random
from collections.abc import Iterable

import torch

from ckptbench.errors import UsageError
from ckptbench.rank.state.arena import Arena
from ckptbench.workloads.image import FileImage


def tensors_of(files: Iterable[FileImage], arena: Arena) -> dict[str, torch.Tensor]:
    """View the shards of some files as tensors, each with a storage of its own."""
    tensors = {}
    for file in files:
        for shard, offset in file.shards:
            if not hasattr(torch, shard.dtype):
                raise UsageError(f"torch {torch.__version__} has no {shard.dtype}; a newer one has")
            size, dtype = shard.size_bytes, getattr(torch, shard.dtype)
            tensor = torch.empty(0 if size else shard.size, dtype=dtype, device=arena.device)
            if size:
                tensor = tensor.set_(arena.storage(file.offset + offset, size)).view(shard.size)
            tensors[shard.name] = tensor
    return tensors


def trainer_state(seed: int, step: int) -> dict[str, object]:
    """Make what a scheduler and a data loader would save. Kept checkpoints depend on it."""
    draw = random.Random(f"{seed}/{step}").random()
    return {
        "step": step,
        "lr_scheduler": {"last_epoch": step, "last_lr": 3e-4 / (step + 1)},
        "dataloader": {"samples_seen": 1024 * step, "shuffle_seed": int(draw * 2**32)},
    }
