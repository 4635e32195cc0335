"""Lightning with a shuffled loader, which saves in the middle of an epoch."""

from pathlib import Path

import continuing
import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.utils.data import DataLoader
from training import Job, launch


class Module(LightningModule):
    def __init__(self):
        super().__init__()
        self.network = continuing.network()

    def training_step(self, batch):
        return self.network(batch).square().mean()

    def on_train_batch_end(self, *_):
        continuing.die_if_asked(self.global_step)

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters())
        return [optimizer], [{"scheduler": continuing.warm_up(optimizer), "interval": "step"}]

    def configure_callbacks(self):
        return ModelCheckpoint(Job().folder, every_n_train_steps=continuing.EVERY, save_last=True)


def main():
    module, last = Module(), Path(Job().folder, "last.ckpt")
    trainer = Trainer(
        max_steps=Job().steps, accelerator="cpu", logger=False, enable_progress_bar=False
    )
    trainer.fit(
        module,
        DataLoader(continuing.samples(), batch_size=4, shuffle=True),
        ckpt_path=last if last.exists() else None,
    )
    continuing.tell(module)


if __name__ == "__main__":
    launch(main, joins=False)
