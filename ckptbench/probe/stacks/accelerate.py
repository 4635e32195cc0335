"""Accelerate's `save_state`."""

from __future__ import annotations

from typing import Any, Iterator

from .. import readers
from ..call import COPYING, Call, Frame, Role
from ..places import argument, place_of
from ..traits import field, note
from . import deepspeed, plain
from .advice import (
    UNSAFE_SAVE,
    Advice,
    Fix,
    Needs,
    Problem,
)
from .declaration import Stack
from .layouts import WEIGHTS, Folder, Layout

ACCELERATE_NAMES = "accelerate.automatic_naming"


def _note_traits(frame: Frame) -> None:
    project = field(frame.given.args[0], "project_configuration")
    note(frame, {ACCELERATE_NAMES: field(project, "automatic_checkpoint_naming")})


def accelerate_saved(frame: Frame, folder: Any) -> None:
    """It may have numbered the folder itself."""
    if folder and frame.notes.event["stack"] == frame.call.stack:
        frame.notes.place = place_of(folder)
    _note_traits(frame)


def _accelerate_calls(module: str = "accelerate.accelerator") -> Iterator[Call]:
    yield Call(
        module,
        "Accelerator.save_state",
        Role.SAVE,
        place=argument(1, "output_dir"),
        after=accelerate_saved,
        is_essential=True,
    )
    yield Call(module, "Accelerator.save_model", Role.EXPORT, place=argument(1, "save_directory"))
    yield Call(module, "Accelerator.get_state_dict", Role.BESIDE, COPYING)
    folder = argument(1, "input_dir")
    yield Call(module, "Accelerator.load_state", Role.LOAD, place=folder, after=readers.loaded)


_STATEFUL_LOADERS = """
from accelerate import DataLoaderConfiguration

stateful = DataLoaderConfiguration(use_stateful_dataloader=True, use_seedable_sampler=True)
Accelerator(..., dataloader_config=stateful)
"""

ADVICE = Advice(
    fixes=(
        deepspeed.NO_WRITER,
        Fix(
            UNSAFE_SAVE,
            "give `save_state` and `load_state` their folders yourself, since automatic naming "
            "deletes before it saves and loads unfinished folders",
            ("ProjectConfiguration(..., automatic_checkpoint_naming=False)", *plain.RESUME.code),
            Needs((ACCELERATE_NAMES,)),
        ),
        plain.SAVE_TOGETHER,
        plain.RESUME,
        plain.SEED_EACH_STEP,
        Fix(
            (Problem.LOSES_DATA_PLACE,),
            "install torchdata, and let `save_state` keep each prepared loader's place",
            (_STATEFUL_LOADERS,),
        ),
        Fix(
            (Problem.LOSES_SCHEDULE, Problem.LOSES_MODULES),
            "give it to `accelerator.register_for_checkpointing` before the first load or save",
        ),
    )
)


def _wrote(folder: Folder) -> bool:
    has_both = "optimizer.bin" in folder.files and "scheduler.bin" in folder.files
    return has_both or folder.has(r"random_states_\d+\.pkl")


def _needs(folder: Folder) -> Iterator[str]:
    if not folder.has(WEIGHTS):
        yield "model.safetensors"
    if "scheduler.bin" in folder.files and not folder.has("optimizer.*|pytorch_model/.*"):
        yield "optimizer.bin"
    yield from folder.numbered("random_states_{}.pkl", 1)
    yield from folder.numbered("custom_checkpoint_{}.pkl")


ACCELERATE = Stack(
    "accelerate",
    "Accelerate",
    ("accelerate",),
    tuple(_accelerate_calls()),
    ADVICE,
    layout=Layout(_wrote, _needs),
)
