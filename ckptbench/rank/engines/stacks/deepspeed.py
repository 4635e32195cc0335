"""DeepSpeed's own save and resume under ZeRO-2: rank 0 writes the weights, each rank its states."""

import importlib
import os
from typing import Any

import torch

from ckptbench.rank.engines.base import StepFolder
from ckptbench.rank.engines.stacks.holders import Moments, StackEngine, Weights, hold_as_weights
from ckptbench.rank.engines.statedicts import StateDict
from ckptbench.rank.state.arena import Arena

_TAG = "global_step0"  # Our own folder names the step.
_BUCKET_ELEMENTS = 4096


class DeepSpeedEngine(StackEngine):
    def set_up(self, weights: StateDict, moments: StateDict, device: torch.device) -> None:
        deepspeed = _imported(device)
        model = Weights(device)
        master = _master_weights(moments)
        self.moments = Moments(model.parameters(), moments)
        buckets = dict.fromkeys(("reduce_bucket_size", "allgather_bucket_size"), _BUCKET_ELEMENTS)
        settings = {
            "train_micro_batch_size_per_gpu": 1,
            "zero_optimization": {"stage": 2, **buckets},
            "zero_allow_untested_optimizer": True,
        }
        self._engine, zero, *_ = deepspeed.initialize(
            model=model, optimizer=self.moments, config=settings
        )
        hold_as_weights(model, weights)
        self._engine.checkpoint_engine.load = _load_without_code
        if master is not None:
            zero.single_partition_of_fp32_groups[0].data = master
            zero.groups_padding[0] = 0

    def save(self, source: Arena, folder: StepFolder, step: int) -> None:
        with self.library_errors(folder, "write"):
            self._engine.save_checkpoint(folder.location, tag=_TAG)

    def resume(self, folder: StepFolder) -> None:
        loaded_from, _ = self._engine.load_checkpoint(folder.location, tag=_TAG)
        if loaded_from is None:
            raise FileNotFoundError(f"{_TAG}/mp_rank_00_model_states.pt")


def _imported(device: torch.device) -> Any:
    """Import DeepSpeed, which picks its device as it loads."""
    os.environ["DS_ACCELERATOR"] = device.type
    if device.type != "cpu":
        os.environ["LOCAL_RANK"] = str(device.index)
    import deepspeed

    # `from deepspeed.comm import torch` would give torch itself.
    collectives: Any = importlib.import_module("deepspeed.comm.torch")
    collectives.build_shm_op = lambda: None  # It would need a compiler, and no save uses it.
    deepspeed.utils.logger.setLevel("ERROR")
    return deepspeed


def _master_weights(moments: StateDict) -> torch.Tensor | None:
    """Take one flat tensor out for ZeRO's partition of the weights, which a resume copies into."""
    flat = (name for name, t in moments.items() if t.dtype == torch.float32 and t.dim() == 1)
    name = max(flat, key=lambda name: moments[name].numel(), default=None)
    return None if name is None else moments.pop(name)


def _load_without_code(path: str, map_location: Any = None) -> Any:
    """Load as DeepSpeed does, but unpickle only its own plain classes."""
    from deepspeed.runtime.fp16.loss_scaler import LossScaler
    from deepspeed.runtime.zero.config import ZeroStageEnum
    from deepspeed.utils.tensor_fragment import fragment_address

    with torch.serialization.safe_globals([LossScaler, ZeroStageEnum, fragment_address, set]):
        return torch.load(path, map_location=map_location, weights_only=True)
