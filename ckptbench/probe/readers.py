"""Note what a call's arguments and result tell, once it has returned."""

from __future__ import annotations

import os
from contextlib import suppress
from typing import Any

from . import traits
from .call import SERIALISING, Frame, Notes, Role
from .places import files_below, is_url, place_of
from .tensors import layout_of_state, signature_of


def saved_file(frame: Frame, _result: Any) -> None:
    """`torch.save` and safetensors take the state first, and then the file."""
    notes, given = frame.notes, frame.given
    state = given.args[0] if given.args else given.get(0, "obj") or given.get(0, "tensors")
    size_bytes = size_of(given.get(1, "f"), frame.place)
    if frame.place is None:
        frame.phase = SERIALISING
        layout = layout_of_state(state, notes.place or "", size_bytes, notes.trained_bytes)
        notes.in_memory = size_bytes, layout
    else:
        note_file(notes, frame.place, size_bytes, state)
        traits.note_s3fs(frame)


def note_file(notes: Notes, place: str, size_bytes: int, state: Any) -> None:
    # If this fails, no save may have a size, or those with none would count as too small.
    layout = layout_of_state(state, place, size_bytes, notes.trained_bytes)
    notes.files[place] = size_bytes
    if layout is not None:
        notes.layouts[place] = layout
    signature = signature_of(state)
    if signature is not None:
        notes.duplicate_bytes += min(size_bytes, notes.signatures.get(signature, 0))
        notes.signatures[signature] = size_bytes


def size_of(target: Any, place: str | None) -> int:
    with suppress(OSError, ValueError):
        if hasattr(target, "tell"):
            return int(target.tell())
        if place and not is_url(place):
            return os.stat(place).st_size
    return 0


def loaded_file(frame: Frame, result: Any) -> None:
    """A tensor or a list that was loaded is data. A checkpoint is a dictionary."""
    if isinstance(result, dict):
        frame.notes.has_loaded = True
        if frame.place:
            size_bytes = getattr(frame.given.get(0, "f"), "size", None)  # fsspec's files tell it.
            frame.notes.files[frame.place] = size_bytes or size_of(None, frame.place)


def loaded(frame: Frame, _result: Any) -> None:
    frame.notes.has_loaded = True


def note_signature(frame: Frame, state: Any) -> None:
    signature = signature_of(state)
    if signature is not None:
        frame.notes.signatures.setdefault(signature, 0)


def closed_stream(frame: Frame, _result: Any) -> None:
    stream = frame.given.args[0]
    if frame.place:
        frame.notes.files.setdefault(frame.place, stream.loc)


def copied_file(frame: Frame, _result: Any) -> None:
    _note_copy(frame, place_of(frame.given.get(1, "dst")))


def uploaded_file(frame: Frame, _result: Any) -> None:
    file_system, path = frame.given.args[1].__self__, frame.given.get(3, "rpath")
    if isinstance(path, str):
        _note_copy(frame, place_of(file_system.unstrip_protocol(path)))


def uploaded_by_boto3(frame: Frame, _result: Any) -> None:
    _note_copy(frame, f"s3://{frame.given.get(2, 'bucket')}/{frame.given.get(3, 'key')}")


def uploaded_to_gcs(frame: Frame, _result: Any) -> None:
    blob = frame.given.args[0]
    _note_copy(frame, f"gs://{blob.bucket.name}/{blob.name}")


def _note_copy(frame: Frame, copy: str | None) -> None:
    if copy and frame.place and frame.notes.event["role"] == Role.BESIDE:
        frame.notes.place, frame.notes.event["copy_of"] = copy, frame.place
        frame.notes.files[copy] = size_of(None, frame.place)
        frame.notes.originals[copy] = frame.place


def note_upload(notes: Notes, source: str, place: str) -> None:
    """Note that a folder was sent to its final place, which then stands for the checkpoint."""
    notes.place = place
    notes.event.pop("copy_of", None)
    for path, status in files_below(source):
        notes.files.pop(path, None)
        notes.files[place + path[len(source) :]] = status.st_size
        notes.sent.append(notes.originals.get(path, path))
