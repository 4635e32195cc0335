"""Note what a call's arguments and result tell, once it has returned."""

from __future__ import annotations

import os
from contextlib import suppress
from typing import Any

from . import traits
from .call import SERIALISING, Frame, Notes, Role
from .places import is_url, of_deepspeed_commit, place_of
from .tensors import layout_of_plan, layout_of_state, signature_of


def saved_file(frame: Frame, _result: Any) -> None:
    """`torch.save` and safetensors take the state first, and then the file."""
    notes, given = frame.notes, frame.given
    state = given.args[0] if given.args else given.get(0, "obj") or given.get(0, "tensors")
    size_bytes = _size_of(given.get(1, "f"), frame.place)
    if frame.place is None:
        frame.phase = SERIALISING
        notes.in_memory = size_bytes, layout_of_state(state, notes.place or "", size_bytes)
    else:
        _note_file(notes, frame.place, size_bytes, state)
        traits.of_s3fs(frame)


def _note_file(notes: Notes, place: str, size_bytes: int, state: Any) -> None:
    # If this fails, no save may have a size, or those with none would count as too small.
    layout = layout_of_state(state, place, size_bytes)
    notes.files[place] = size_bytes
    if layout is not None:
        notes.layouts[place] = layout
    signature = signature_of(state)
    if signature is not None:
        notes.duplicate_bytes += min(size_bytes, notes.signatures.get(signature, 0))
        notes.signatures[signature] = size_bytes


def _size_of(target: Any, place: str | None) -> int:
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
            frame.notes.files[frame.place] = size_bytes or _size_of(None, frame.place)


def loaded(frame: Frame, _result: Any) -> None:
    frame.notes.has_loaded = True


def gathered_state(frame: Frame, state: Any) -> None:
    _note_signature(frame, state)


def dcp_saved(frame: Frame, _result: Any) -> None:
    _note_signature(frame, frame.given.get(0, "state_dict"))
    traits.of_dcp(frame)


def _note_signature(frame: Frame, state: Any) -> None:
    signature = signature_of(state)
    if signature is not None:
        frame.notes.signatures.setdefault(signature, 0)


def dcp_started(frame: Frame, response: Any) -> None:
    frame.notes.is_pending = True
    frame.notes.future = response
    dcp_saved(frame, response)


def left_to_background(frame: Frame, _result: Any) -> None:
    frame.notes.is_pending = True


def dcp_planned(frame: Frame, _result: Any) -> None:
    layout = layout_of_plan(frame.given.get(1, "plan"))
    if layout is not None and frame.place:
        frame.notes.layouts[frame.place] = layout


def dcp_wrote(frame: Frame, future: Any) -> None:
    dcp_planned(frame, future)
    if future.done():
        dcp_results(frame, future.value())


def dcp_results(frame: Frame, results: Any) -> None:
    if not isinstance(results, list):  # Megatron returns an error in their place.
        return
    sizes: dict[str, int] = {}
    for result in results:
        name = result.storage_data.relative_path
        sizes[name] = sizes.get(name, 0) + result.size_in_bytes
    frame.notes.files.update({f"{frame.place}/{name}": size for name, size in sizes.items()})
    frame.notes.event["completes"] = frame.place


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


def _note_copy(frame: Frame, copy: str | None) -> None:
    if copy and frame.place and frame.notes.event["role"] == Role.BESIDE:
        frame.notes.place, frame.notes.event["copy_of"] = copy, frame.place
        frame.notes.files[copy] = _size_of(None, frame.place)


def megatron_saved(frame: Frame, request: Any) -> None:
    frame.notes.is_pending = request is not None


def accelerate_saved(frame: Frame, folder: Any) -> None:
    """It may have numbered the folder itself."""
    if folder and frame.notes.event["stack"] == frame.call.stack:
        frame.notes.place = place_of(folder)
    traits.of_accelerate(frame)


def trainer_saved(frame: Frame, _result: Any) -> None:
    frame.notes.job_step = int(frame.given.args[0].state.global_step)
    traits.of_trainer(frame)


def lightning_saved(frame: Frame, _result: Any) -> None:
    frame.notes.job_step = int(frame.given.args[0].global_step)
    traits.of_lightning(frame)


def deepspeed_saved(frame: Frame, _result: Any) -> None:
    engine = frame.given.args[0]
    frame.notes.job_step = int(engine.global_steps)
    frame.notes.is_pending = of_deepspeed_commit(frame.given) is not None
    traits.of_deepspeed(frame)


def deepspeed_opened(frame: Frame, writer: Any) -> None:
    """A writer that shares a file with other ranks adds its number to the name."""
    place = place_of(writer.file_path())
    if place:
        frame.notes.files[place] = 0


def deepspeed_wrote(frame: Frame, _result: Any) -> None:
    state = frame.given.get(1, "state_dict")
    for place in list(frame.notes.files):
        if frame.place and place.startswith(frame.place):
            _note_file(frame.notes, place, _size_of(None, place), state)


def deepspeed_committed(frame: Frame, _result: Any) -> None:
    frame.notes.event["completes"] = frame.place
