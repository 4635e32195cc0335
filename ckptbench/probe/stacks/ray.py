"""Ray Train, which uploads a folder that the job's own code has written."""

from __future__ import annotations

import os
from typing import Any, Callable, Iterator

from .. import readers
from ..call import WAITING, WRITING, Call, Frame, Given, Role
from ..places import place_of
from . import plain, snippets
from .advice import IN_BUCKET, Advice, Fix, Needs, Problem
from .declaration import Stack
from .layouts import Registry

_SCHEMES = {"local": "file", "gcs": "gs"}
_DRIVER_MODE = 0


def _place(file_system: Any, path: str) -> str | None:
    """pyarrow names a file system of fsspec's as `py::fsspec+('s3', 's3a')`."""
    name = file_system.type_name.rpartition("+")[2].strip("('").partition("'")[0]
    return place_of(f"{_SCHEMES.get(name, name)}://{path}")


def _of_checkpoint(checkpoint: Any) -> str | None:
    return _place(checkpoint.filesystem, checkpoint.path)


def _stored_as(context: Any, name: str) -> str | None:
    storage = context.storage_context
    return _place(storage.storage_filesystem, storage.build_checkpoint_path_from_name(name))


def _named(frame: Frame, name: str) -> None:
    frame.notes.place = frame.notes.place or _stored_as(frame.given.args[0], name)


def _reported(frame: Frame, _result: Any) -> None:
    mode = frame.given.get(4, "checkpoint_upload_mode")
    frame.notes.is_pending = getattr(mode, "name", "") == "ASYNC"


def _uploaded(frame: Frame, stored: Any) -> None:
    source, place = _of_checkpoint(frame.given.get(1, "checkpoint")), _of_checkpoint(stored)
    if source and place:
        readers.note_upload(frame.notes, source, place)


def _pass_probe_on(given: Given, archive: str) -> None:
    """The workers of a cluster that was already running inherit nothing from the driver."""
    config = given.get(8, "job_config")
    if given.get(2, "mode") != _DRIVER_MODE or given.get(0, "node").is_head():
        return
    environment = dict(config.runtime_env)
    variables = dict(environment.get("env_vars") or {})
    variables["PYTHONPATH"] = os.pathsep.join(
        (archive, variables.get("PYTHONPATH", "${PYTHONPATH}"))
    )
    config.set_runtime_env({**environment, "env_vars": variables})


def _has_checkpoint(index: int) -> Callable[[Given], bool]:
    return lambda given: given.get(index, "checkpoint") is not None


def _calls(v2: str = "ray.train.v2._internal.execution") -> Iterator[Call]:
    context, v1 = f"{v2}.context", "ray.train._internal"
    yield Call(
        context,
        "TrainContext.report",
        Role.SAVE,
        when=_has_checkpoint(2),
        after=_reported,
        is_essential=True,
    )
    naming = "TrainContext._sync_checkpoint_dir_name_across_ranks"
    yield Call(context, naming, Role.PART, WAITING, after=_named)
    yield Call(
        context,
        "TrainContext._upload_checkpoint",
        Role.SAVE,
        WRITING,
        lambda given: _stored_as(given.args[0], given.get(1, "checkpoint_dir_name")),
        when=_has_checkpoint(3),
    )
    yield Call(f"{v1}.session", "_TrainSession.report", Role.SAVE, when=_has_checkpoint(2))
    for package in (v1, v2):
        persist = "StorageContext.persist_current_checkpoint"
        yield Call(f"{package}.storage", persist, Role.PART, WRITING, after=_uploaded)
    for name in ("as_directory", "to_directory", "_download_to_temp_dir"):
        yield Call(
            "ray.train._checkpoint",
            f"Checkpoint.{name}",
            Role.LOAD,
            place=lambda given: _of_checkpoint(given.args[0]),
            after=readers.loaded,
        )
    yield Call("ray._private.worker", "connect", Role.CONNECT, prepare=_pass_probe_on)


_UPLOAD_DURABLY = '''
import ray.train
from pathlib import Path

def upload_durably(checkpoint, name):
    """Copy a checkpoint to the run's folder as Ray does, and then sync it."""
    stored = ray.train.get_context().get_storage().persist_current_checkpoint(checkpoint, name)
    sync(*Path(stored.path).rglob("*"), stored.path, Path(stored.path).parent)
    return stored

train.report(..., checkpoint_upload_fn=upload_durably)
'''

ADVICE = Advice(
    fixes=(
        Fix(
            (Problem.UNSYNCED,),
            "report each checkpoint with `upload_durably`, since Ray's own copy is never synced. "
            "Ray does not sync its list of checkpoints either, so a bucket is the safer place",
            (snippets.SYNC, _UPLOAD_DURABLY),
            Needs(lacks=(IN_BUCKET,), since={"ray": "2.51"}),
        ),
        Fix(
            (Problem.SAME_FILE,),
            "report a checkpoint on rank 0 alone, and `checkpoint=None` on the others, if all "
            "ranks hold the same state",
        ),
        Fix(
            (Problem.NO_RESUME,),
            "load what `ray.train.get_checkpoint()` gives, and start the job with the same `name` "
            "and `storage_path` in its `RunConfig`",
        ),
        plain.SAVE_OPTIMIZER,
        plain.LOAD_ALL,
        *plain.SAME_RUN,
    )
)


def _registered(snapshot: Any) -> Iterator[str]:
    for result in (*snapshot["checkpoint_results"], snapshot["latest_checkpoint_result"]):
        if result:
            yield result["checkpoint_dir_name"]


RAY = Stack(
    "ray-train",
    "Ray Train",
    ("ray",),
    tuple(_calls()),
    ADVICE,
    registry=Registry(
        "checkpoint_manager_snapshot.json",
        _registered,
        r"checkpoint_\d{4}-\d\d-\d\d_\d\d-\d\d-\d\d\.\d{6}",
    ),
    only_moves_files=True,
)
