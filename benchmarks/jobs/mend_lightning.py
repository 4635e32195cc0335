"""The manual's mend for Lightning."""

import os

from lightning.pytorch.plugins.io import TorchCheckpointIO
from mend import sync


class Durable(TorchCheckpointIO):
    def save_checkpoint(self, checkpoint, path, storage_options=None):
        partial = os.path.join(os.path.dirname(path), "partial")
        super().save_checkpoint(checkpoint, partial, storage_options)
        sync(partial)
        os.replace(partial, path)
        sync(path)
