"""Lightning with ModelCheckpoint, on a folder or a URL. It resumes if it can."""

import time

import common
import fsspec
import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins.io import AsyncCheckpointIO

parser = common.parser()
parser.add_argument("--last", choices=("copy", "link"), help="save_last")
parser.add_argument("--keep-all", action="store_true")
parser.add_argument("--resume-from", default="last")
parser.add_argument("--background", action="store_true", help="use AsyncCheckpointIO")
parser.add_argument("--evaluation-s", type=float, default=0.0)
parser.add_argument("--resume-last-file", action="store_true", help='"last" finds none in a bucket')
options = parser.parse_args()
if options.resume_last_file:
    file_system, path = fsspec.url_to_fs(last := f"{options.folder}/last.ckpt")
    options.resume_from = last if file_system.exists(path) else None


class Module(LightningModule):
    def __init__(self):
        super().__init__()
        self.layers = common.layers(options)

    def training_step(self, batch, _):
        time.sleep(options.step_s)
        return self.layers(batch).square().mean()

    def validation_step(self, batch, _):
        time.sleep(options.evaluation_s)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


class TimedCheckpoint(ModelCheckpoint):
    def _save_checkpoint(self, trainer, filepath):
        with common.timed(options, "save", trainer.global_step):
            super()._save_checkpoint(trainer, filepath)

    def _remove_checkpoint(self, trainer, filepath):
        with common.timed(options, "save", trainer.global_step):
            super()._remove_checkpoint(trainer, filepath)


checkpoints = TimedCheckpoint(
    options.folder,
    every_n_train_steps=None if options.evaluation_s else options.every,
    save_last={"copy": True, "link": "link", None: None}[options.last],
    save_top_k=-1 if options.keep_all else 1,
)
trainer = Trainer(
    accelerator=options.device,
    devices=1,
    max_steps=options.steps,
    callbacks=[checkpoints],
    plugins=[AsyncCheckpointIO()] if options.background else None,
    val_check_interval=options.every,
    limit_val_batches=1 if options.evaluation_s else 0,
    num_sanity_val_steps=0,
    logger=False,
    enable_progress_bar=False,
    enable_model_summary=False,
)
batches = torch.utils.data.DataLoader(torch.ones(4096, options.width))
trainer.fit(Module(), batches, batches, ckpt_path=options.resume_from)
