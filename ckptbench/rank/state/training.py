"""A small transformer that really trains. It is apart from the state that is checkpointed."""

import torch
from torch import nn

from ckptbench.rank.state.cuda import CudaDevice

# Width, layers, batch and sequence length: passes of some milliseconds, made of many operations.
_SIZES = {"cpu": (64, 2, 4, 32), "cuda": (1024, 8, 8, 512)}
_VOCABULARY = 1024


class SmallTransformer:
    """Trains on one random batch, to load the device and the interpreter as a real job does."""

    def __init__(self, gpu: CudaDevice | None) -> None:
        device = gpu.device if gpu else torch.device("cpu")
        self._gpu, self._device = gpu, device
        width, depth, batch, length = _SIZES[device.type]
        torch.manual_seed(0)
        with device:
            layers = (
                nn.TransformerEncoderLayer(
                    d_model=width,
                    nhead=width // 32,
                    dim_feedforward=4 * width,
                    dropout=0.0,
                    batch_first=True,
                    norm_first=True,
                )
                for _ in range(depth)
            )
            self._model = nn.Sequential(
                nn.Embedding(_VOCABULARY, width), *layers, nn.Linear(width, _VOCABULARY)
            )
            self._tokens, self._labels = torch.randint(_VOCABULARY, (2, batch, length))
        # It must not converge: the tiny gradients of a learnt batch are slow on a CPU.
        self._optimizer = torch.optim.AdamW(self._model.parameters(), lr=1e-7)

    def forward_and_backward(self, passes: int) -> None:
        """Run so many forward and backward passes, and wait until the device has done them."""
        on_gpu = self._device.type == "cuda"
        for _ in range(passes):
            with torch.autocast(self._device.type, enabled=on_gpu):
                logits = self._model(self._tokens)
                loss = nn.functional.cross_entropy(logits.flatten(0, 1), self._labels.flatten())
            # On a GPU, autograd's own threads would do this, and their CPU time would be charged
            # to the save in flight. Only the calling thread's is known to be the trainer's.
            with torch.autograd.set_multithreading_enabled(False):
                loss.backward()
        self._await_gpu()

    def update(self) -> None:
        """Take the optimizer's step, and wait until the device has done it."""
        self._optimizer.step()
        self._optimizer.zero_grad()
        self._await_gpu()

    def _await_gpu(self) -> None:
        if self._gpu:
            self._gpu.await_compute()
