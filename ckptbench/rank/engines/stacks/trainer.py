"""Hugging Face Trainer's own save and resume, as under DDP."""

import os
import tempfile

import torch
import transformers

from ckptbench.rank.engines.base import StepFolder
from ckptbench.rank.engines.stacks.holders import Moments, StackEngine, Weights, hold_as_weights
from ckptbench.rank.engines.statedicts import StateDict
from ckptbench.rank.state.arena import Arena

# Our own folder names the step.
_CHECKPOINT = "checkpoint-0"


class TrainerEngine(StackEngine):
    def set_up(self, weights: StateDict, moments: StateDict, device: torch.device) -> None:
        transformers.logging.set_verbosity_error()
        model = Weights(device)
        self.moments = Moments(model.parameters(), moments)
        schedule = torch.optim.lr_scheduler.LambdaLR(self.moments, lambda _: 1.0)
        on_cpu = device.type == "cpu"
        if not on_cpu:  # Accelerate takes its GPU from this, and ranks may share one.
            os.environ["LOCAL_RANK"] = str(device.index)
        settings = transformers.TrainingArguments(
            tempfile.mkdtemp(),
            use_cpu=on_cpu,
            ddp_backend="gloo" if self.config.ranks > 1 else None,
            report_to=[],
            disable_tqdm=True,
        )
        self._trainer = transformers.Trainer(model, settings, optimizers=(self.moments, schedule))
        hold_as_weights(model, weights)  # Only now, since Trainer copies a model to its device.

    def save(self, source: Arena, folder: StepFolder, step: int) -> None:
        self.gather()
        self._trainer.args.output_dir = folder.location
        with self.library_errors(folder, "write"):
            self._trainer._save_checkpoint(self._trainer.model, trial=None)

    def resume(self, folder: StepFolder) -> None:
        checkpoint = f"{folder.location}/{_CHECKPOINT}"
        self._trainer._load_from_checkpoint(checkpoint)
        transformers.TrainerState.load_from_json(f"{checkpoint}/trainer_state.json")
        self._trainer._load_optimizer_and_scheduler(checkpoint)
        self._trainer._load_rng_state(checkpoint)
