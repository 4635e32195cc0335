"""Lightning. The strategies that ask for a GPU are the real ones, less that check."""

import importlib
import os

import torch
from lightning.pytorch import LightningModule, Trainer, strategies
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins.environments import TorchElasticEnvironment
from lightning.pytorch.plugins.io import AsyncCheckpointIO
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from training import DEVICE, EVERY, Job, Model, launch, sgd


class Module(LightningModule):
    def __init__(self):
        super().__init__()
        self.model = Model()

    def configure_model(self):
        if isinstance(self.trainer.strategy, strategies.ModelParallelStrategy):
            fully_shard(self.model, mesh=self.device_mesh["data_parallel"])

    def on_train_start(self):
        Job().tell_start(self.global_step)

    def training_step(self, *_):
        return self.model(self.global_step)

    def configure_optimizers(self):
        return sgd(self.parameters())


class DeepSpeedOnCpu(strategies.DeepSpeedStrategy):
    def setup_environment(self):
        os.environ["DS_ACCELERATOR"] = "cpu"
        collectives = importlib.import_module("deepspeed.comm.torch")
        collectives.build_shm_op = lambda: None  # That would need a compiler.
        self.parallel_devices = [torch.device("cpu", index) for index in range(2)]
        strategies.DDPStrategy.setup_environment(self)


class FsdpOnCpu(strategies.FSDPStrategy):
    def _setup_model(self, model):
        return FullyShardedDataParallel(model, device_id=torch.device("cpu"), use_orig_params=True)


def strategy_of(job):
    if "deepspeed" in job:
        zero = {"stage": 1, "reduce_bucket_size": 1e6, "allgather_bucket_size": 1e6}
        config = {"zero_optimization": zero, "zero_allow_untested_optimizer": True}
        return DeepSpeedOnCpu(config=config | {"gradient_clipping": 0})
    if "fsdp" in job:
        return FsdpOnCpu(state_dict_type="sharded")
    if "model-parallel" in job:
        return strategies.ModelParallelStrategy(data_parallel_size=2, tensor_parallel_size=1)
    return "auto" if "one-rank" in job else "ddp"


def main():
    job = Job()
    folder = job.folder
    checkpoints = ModelCheckpoint(
        folder,
        every_n_train_steps=EVERY,
        save_last="link" if "link" in job else "no-last" not in job,
        save_weights_only="no-optimizer" in job,
    )
    if "one-rank" not in job:
        os.environ.update(TORCHELASTIC_RUN_ID="job", GROUP_RANK="0")
        assert TorchElasticEnvironment.detect()
    trainer = Trainer(
        accelerator=DEVICE,
        devices=1 if "one-rank" in job else 2,
        strategy=strategy_of(job),
        max_steps=job.steps,
        callbacks=[checkpoints],
        plugins=[AsyncCheckpointIO()] if "background" in job else None,
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    last = f"{folder}/last.ckpt" if job.storage.exists(f"{job.root}/last.ckpt") else None
    batches = torch.utils.data.DataLoader(torch.zeros(1024))
    trainer.fit(Module(), batches, ckpt_path=None if "no-resume" in job else last)


if __name__ == "__main__":
    launch(main, joins=False)
