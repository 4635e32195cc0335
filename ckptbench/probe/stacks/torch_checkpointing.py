"""torch_checkpointing's `CheckpointManager`, whose background saves run in a process of its own."""

from __future__ import annotations

from typing import Any

from .. import readers
from ..call import COPYING, WRITING, Call, Frame, Role
from ..places import argument, place_of
from .declaration import Stack
from .plain import OF_A_LIBRARY

_MANAGER = "torch_checkpointing.checkpoint_manager"
_WRITER = "torch_checkpointing.checkpoint_writer"


def _started(frame: Frame, future: Any) -> None:
    frame.notes.is_pending = future is not None
    frame.notes.future = future


def _wrote_keys(frame: Frame, _result: Any) -> None:
    for key, _, path in frame.given.get(1, "save_items"):
        if place := place_of(path):
            state = frame.given.get(2, "state_dict")[key]
            readers.note_file(frame.notes, place, readers.size_of(None, place), state)


def _wrote_file(frame: Frame, _result: Any) -> None:
    if frame.place:
        frame.notes.files[frame.place] = readers.size_of(None, frame.place)


_CHECKPOINT, _PATH = argument(1, "checkpoint_id"), argument(1, "path")
TORCH_CHECKPOINTING = Stack(
    "torch-checkpointing",
    "torch_checkpointing",
    ("torch_checkpointing",),
    (
        Call(
            _MANAGER,
            "CheckpointManager.save",
            Role.SAVE,
            COPYING,
            _CHECKPOINT,
            after=_started,
            is_essential=True,
        ),
        Call(
            _MANAGER, "CheckpointManager.load", Role.LOAD, place=_CHECKPOINT, after=readers.loaded
        ),
        Call("torch_checkpointing.lock", "RWLock._acquire_read", Role.WAIT, COPYING),
        Call(_WRITER, "CheckpointWriter.write", Role.SAVE, WRITING, _PATH),
        Call(_WRITER, "CheckpointWriter._write_keys", Role.PART, WRITING, after=_wrote_keys),
        Call(
            "torch_checkpointing.storage.filesystem",
            "LocalFileSystemStorage.write",
            Role.PART,
            WRITING,
            _PATH,
            after=_wrote_file,
        ),
    ),
    OF_A_LIBRARY,
    loads_in_place=True,
)
