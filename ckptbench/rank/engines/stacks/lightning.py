"""Lightning's own save and resume, as under DDP: rank 0 writes one file, which all ranks read."""

import logging
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import lightning
import torch
from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.plugins.io import AsyncCheckpointIO
from lightning.pytorch.trainer.states import TrainerFn

from ckptbench.backends.activity import watching
from ckptbench.probe.stacks.advice import lines_of
from ckptbench.probe.stacks.lightning import BACKGROUND_IO
from ckptbench.rank.engines.base import InFlight, StepFolder, WrittenFiles, done
from ckptbench.rank.engines.stacks.holders import Moments, StackEngine, Weights, hold_as_weights
from ckptbench.rank.engines.statedicts import StateDict
from ckptbench.rank.state.arena import Arena
from ckptbench.rank.state.state import State

_CHECKPOINT, _LAST = "step.ckpt", "last.ckpt"


class LightningEngine(StackEngine):
    def set_up(self, weights: StateDict, moments: StateDict, device: torch.device) -> None:
        logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
        module = lightning.LightningModule()
        module.weights = Weights(device)
        hold_as_weights(module.weights, weights)
        self.moments = Moments(module.parameters(), moments)
        self._background: Any = self._background_plugin() if self.config.delegates else None
        self._waiter = ThreadPoolExecutor(1, thread_name_prefix="engine")
        self._trainer = lightning.Trainer(
            accelerator=device.type,
            devices=1 if device.type == "cpu" else [device.index],
            plugins=[LightningEnvironment(), *filter(None, [self._background])],
            logger=False,
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
        )
        module.trainer = self._trainer
        self._trainer.state.fn = TrainerFn.FITTING
        self._trainer.strategy.connect(module)
        self._trainer.strategy.optimizers = [self.moments]

    def _background_plugin(self) -> Any:
        if self.config.lightning_snapshot == "device":
            return AsyncCheckpointIO()
        printed: dict[str, Any] = {}  # Measure the very code that `diagnose` prints.
        exec("\n".join(lines_of(BACKGROUND_IO)), printed)
        return printed["BackgroundIO"]()

    def save(self, source: Arena, folder: StepFolder, step: int) -> None:
        self.gather()
        if self.role.rank != 0:
            return
        names = (_CHECKPOINT, _LAST) if self.config.save_last else (_CHECKPOINT,)
        with self.library_errors(folder, "write"):
            for name in names:
                self._trainer.save_checkpoint(f"{folder.location}/{name}")

    def start(self, state: State, folder: StepFolder) -> InFlight:
        with self.saving_into(folder):
            self.save(state.arena, folder, state.step)
        return InFlight(done(None), self._waiter.submit(self._await_files, folder))

    def _await_files(self, folder: StepFolder) -> WrittenFiles:
        with watching(folder.store.backend, folder.key), self.library_errors(folder, "write"):
            self._background.teardown()  # That waits, and raises what its thread met.
        return {}

    def resume(self, folder: StepFolder) -> None:
        connector = self._trainer._checkpoint_connector
        connector._restore_modules_and_callbacks(
            f"{folder.location}/{_CHECKPOINT}", weights_only=True
        )
        connector.restore_training_state()
        connector.resume_end()
