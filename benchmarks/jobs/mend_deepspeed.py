"""The manual's mend for DeepSpeed."""

from pathlib import Path

import torch.distributed as dist
from mend import sync


def save_durably(engine, folder):
    tag = f"global_step{engine.global_steps}"
    engine.save_checkpoint(folder, tag, save_latest=False)
    sync(Path(folder, tag))
    dist.barrier()
    if dist.get_rank() == 0:
        Path(folder, "partial").write_text(tag)
        sync(Path(folder, "partial"))
        sync(Path(folder, "partial").replace(Path(folder, "latest")))
