"""What a file's name tells about its contents."""

import re
from collections.abc import Collection

from ckptbench.probe.stacks import WRITERS
from ckptbench.units import MIB

_TRAINING = re.compile(
    r"optim(?!ized|um)|scheduler\.(pt|bin)|(rng|random|trainer|recipe)_state|mp_rank_", re.I
)
_TENSORS = re.compile(
    r"\.(safetensors|bin|pt|pth|pth\.tar|ckpt|distcp|gguf|h5|msgpack|onnx|npz|nemo|state)$", re.I
)
_TEXT = re.compile(r"\.(py|md|txt|ya?ml)$", re.I)
_BESIDE = re.compile(
    r"\.(py|sh|md|txt|ya?ml|toml|jsonl?|csv|log|out|err|html|pdf|png|jpe?g|gif|mp4|wav|model|wandb)$"
    r"|tfevents|tokenizer\.|^training_args\.bin$",
    re.I,
)
_LOG = re.compile(r"\.(log|out|err|csv|jsonl|txt|wandb)$|tfevents", re.I)
_SETTINGS = re.compile(r"(^|[/_.])(trainer_state|config|metadata|index|tokenizer)\.json$")
_NUMBER = re.compile(r"\d+")


def is_training_state(name: str) -> bool:
    return bool(_TRAINING.search(name.rpartition("/")[2]) and not _TEXT.search(name))


def stack_of(names: Collection[str]) -> str | None:
    """Name the engine of the stack that writes a checkpoint of such files."""
    for stack in (each for each in WRITERS if each.file_patterns):
        if all(any(re.search(p, name, re.I) for name in names) for p in stack.file_patterns):
            return stack.name
    return None


def is_inner_folder(names: Collection[str]) -> bool:
    """Tell whether one stack wrote these files as a part of another stack's checkpoint."""
    patterns = [stack.inner_files for stack in WRITERS if stack.inner_files]
    return any(all(re.search(pattern, name) for name in names) for pattern in patterns)


def is_tensor_file(name: str) -> bool:
    return bool(_TENSORS.search(name))


def is_safetensors(name: str) -> bool:
    return name.lower().endswith(".safetensors")


def dcp_folders(names: Collection[str]) -> list[str]:
    """List the folders, among these paths, that hold a DCP checkpoint."""
    folders = {name.rpartition("/")[0] for name in names if name.endswith(".distcp")}
    return sorted(each for each in folders if f"{each}/.metadata".lstrip("/") in names)


def is_beside_the_data(name: str) -> bool:
    """Tell whether it is a log, a picture, code or settings."""
    return bool(_BESIDE.search(name.rpartition("/")[2]))


def is_a_log(name: str) -> bool:
    return bool(_LOG.search(name))


def is_settings(name: str) -> bool:
    """Tell whether a library reads it as JSON, to load the data beside it."""
    return bool(_SETTINGS.search(name))


def is_state(name: str, size_bytes: int) -> bool:
    """Tell a checkpoint's data from the logs, pictures, settings and code that lie beside it."""
    if not size_bytes or is_beside_the_data(name):
        return False
    return size_bytes > MIB or is_tensor_file(name) or is_training_state(name)


def template(name: str) -> str:
    """Blank out a name's numbers."""
    return _NUMBER.sub("#", name)
