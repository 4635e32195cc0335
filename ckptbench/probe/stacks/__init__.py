"""The training stacks, with one module for each: its calls, file names, traits and advice."""

from .accelerate import ACCELERATE
from .dcp import DCP
from .declaration import Stack
from .deepspeed import DEEPSPEED
from .lightning import LIGHTNING
from .megatron import MEGATRON
from .plain import OWN_FILES, PRETRAINED, SAFETENSORS, TORCH
from .ray import RAY
from .torch_checkpointing import TORCH_CHECKPOINTING
from .torchsnapshot import TORCHSNAPSHOT
from .torchtitan import TORCHTITAN
from .trainer import TRAINER

__all__ = ["STACKS", "TORCH", "WRITERS", "Stack"]

_DECLARED = (
    RAY,
    TRAINER,
    LIGHTNING,
    ACCELERATE,
    DEEPSPEED,
    MEGATRON,
    TORCHTITAN,
    DCP,
    TORCHSNAPSHOT,
    TORCH_CHECKPOINTING,
    PRETRAINED,
    SAFETENSORS,
    TORCH,
    OWN_FILES,
)
STACKS = {stack.name: stack for stack in _DECLARED}
"""A stack comes before those that it is built on."""

WRITERS = (DEEPSPEED, MEGATRON, DCP, TRAINER, LIGHTNING, TORCH, SAFETENSORS)
"""The stacks that have an engine. Of a job's stacks, the first of these writes its bytes."""
