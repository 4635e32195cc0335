"""Load a checkpoint with nothing but Megatron-Core, and save its tensors with `torch.save`."""

import sys

import torch
import torch.distributed as dist
from megatron.core import dist_checkpointing

dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
for folder in sys.argv[1:]:
    torch.save(dist_checkpointing.load_plain_tensors(folder), f"{folder}/plain.pt")
