"""A rank's shards as ordinary torch tensors, and the little state that is no tensor."""

import random
from collections.abc import Iterable

import torch

from ckptbench.planning.image import FileImage
from ckptbench.state.arena import Arena


def tensors_of(files: Iterable[FileImage], arena: Arena) -> dict[str, torch.Tensor]:
    """They lie in the arena, but each has a storage of its own, as a model's tensors do."""
    memory, device = arena.tensor.untyped_storage(), arena.tensor.device
    tensors = {}
    for file in files:
        for shard, offset in file.shards:
            dtype, start = getattr(torch, shard.dtype), file.offset + offset
            tensor = torch.empty(0 if shard.size_bytes else shard.size, dtype=dtype, device=device)
            if shard.size_bytes:
                tensor = tensor.set_(memory[start : start + shard.size_bytes]).view(shard.size)
            tensors[shard.name] = tensor
    return tensors


def trainer_state(seed: int, step: int) -> dict[str, object]:
    """What a scheduler and a data loader would save. Kept checkpoints are verified against it."""
    draw = random.Random(f"{seed}/{step}").random()
    return {
        "step": step,
        "lr_scheduler": {"last_epoch": step, "last_lr": 3e-4 / (step + 1)},
        "dataloader": {"samples_seen": 1024 * step, "shuffle_seed": int(draw * 2**32)},
    }
