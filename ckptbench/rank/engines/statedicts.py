"""State dicts for the engines that write one file for each planned file."""

import functools

import torch

from ckptbench.errors import DataError
from ckptbench.rank.engines.base import parsing
from ckptbench.rank.state.arena import Arena
from ckptbench.rank.state.tensors import tensors_of
from ckptbench.workloads.image import FileImage

StateDict = dict[str, torch.Tensor]


@functools.cache
def state_dict_of(file: FileImage, arena: Arena) -> StateDict:
    """Make a file's state dict once, so that no measured save or load pays for that."""
    return tensors_of([file], arena)


def fill_in(own: StateDict, loaded: StateDict, name: str) -> None:
    """Copy what the file `name` held into our tensors, as `load_state_dict` does."""
    with parsing(name):
        if _outline(loaded) != _outline(own):
            raise DataError(f"{name} holds other tensors than were saved in it")
    for key, tensor in own.items():
        tensor.copy_(loaded[key])


def _outline(tensors: StateDict) -> dict[str, object]:
    return {name: (tensor.dtype, tensor.shape) for name, tensor in tensors.items()}
