"""The manual's mend for Trainer."""

from pathlib import Path

import torch.distributed as dist
from mend import sync
from transformers import TrainerCallback


class Commit(TrainerCallback):
    def on_save(self, args, state, control, **_):
        folder = Path(args.output_dir, f"checkpoint-{state.global_step}")
        if dist.is_initialized():
            dist.barrier()
        sync(folder)
        if dist.is_initialized():
            dist.barrier()
        (folder / "whole").touch()
        sync(folder)
