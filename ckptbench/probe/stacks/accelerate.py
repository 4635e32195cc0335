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
)
from .declaration import Stack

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
    )
)


ACCELERATE = Stack(
    "accelerate",
    "Accelerate",
    ("accelerate",),
    tuple(_accelerate_calls()),
    ADVICE,
)
