"""Megatron-Core's `dist_checkpointing`."""

from __future__ import annotations

from typing import Any, Iterator

from .. import readers
from ..call import COPYING, WRITING, Call, Frame, Role
from ..places import argument
from . import dcp, plain, snippets
from .advice import (
    IN_BACKGROUND,
    Advice,
    Fix,
    Needs,
    Offer,
    Problem,
)
from .declaration import Stack


def megatron_saved(frame: Frame, request: Any) -> None:
    frame.notes.is_pending = request is not None


def _megatron_calls(package: str = "megatron.core.dist_checkpointing") -> Iterator[Call]:
    module, folder = f"{package}.serialization", argument(1, "checkpoint_dir")
    yield Call(module, "save", Role.SAVE, place=folder, after=megatron_saved, is_essential=True)
    yield Call(module, "load", Role.LOAD, place=folder, after=readers.loaded)
    # From 0.17 its background saves are those of nvidia-resiliency-ext.
    resiliency = "nvidia_resiliency_ext.checkpointing.async_ckpt"
    for module in (f"{package}.strategies.async_utils", f"{resiliency}.core"):
        yield Call(module, "AsyncCallsQueue.schedule_async_request", Role.BESIDE, COPYING)
        yield Call(module, "AsyncCallsQueue.maybe_finalize_async_calls", Role.WAIT, WRITING)
        yield Call(module, "AsyncRequest.execute_sync", Role.WAIT, WRITING)
    for module in (f"{package}.strategies.filesystem_async", f"{resiliency}.filesystem_async"):
        writer, place = "FileSystemWriterAsync", dcp.of_dcp_writer
        prepare, retrieve = f"{writer}.prepare_write_data", f"{writer}.retrieve_write_results"
        yield Call(module, prepare, Role.PART, COPYING, place, after=dcp.dcp_planned)
        yield Call(module, retrieve, Role.PART, WRITING, place, after=dcp.dcp_results)
        yield Call(module, f"{writer}.write_preloaded_data", Role.WORKER, WRITING)


_IN_BACKGROUND = """
from megatron.core import dist_checkpointing
from megatron.core.dist_checkpointing.strategies.async_utils import AsyncCallsQueue

save_queue = AsyncCallsQueue()

def finish_save():
    save_queue.maybe_finalize_async_calls(blocking=True)

def save_in_background(*arguments, afterwards, **options):
    finish_save()
    request = dist_checkpointing.save(*arguments, async_sharded_save=True, **options)
    request.add_finalize_fn(afterwards)
    save_queue.schedule_async_request(request)
"""
_USE = (
    "save_in_background(..., afterwards=afterwards)  "
    "# in place of dist_checkpointing.save(...) and afterwards()\n"
    "save_queue.maybe_finalize_async_calls()  # after each step"
)
_SCHEDULE_DURABLY = """
from pathlib import Path

def schedule_durably(queue, path, request):
    request.add_finalize_fn(lambda: sync_together(Path(path)))
    queue.schedule_async_request(request)

schedule_durably(queue, path, ...)  # in place of queue.schedule_async_request(...)
"""
_FROM_WHOLE = snippets.resume_from_newest("step-*/metadata.json")

ADVICE = Advice(
    fixes=(
        plain.SAVE_TOGETHER,
        Fix(
            (Problem.UNSYNCED,),
            "start each save with `schedule_durably`, which also syncs its small files",
            (*snippets.SYNC_TOGETHER, _SCHEDULE_DURABLY),
            Needs((IN_BACKGROUND,)),
        ),
        Fix(
            (Problem.DELETES_EARLY, Problem.LOSES_TRACK),
            "delete the older checkpoint only after `maybe_finalize_async_calls` has finished the "
            "newer",
            needs=Needs((IN_BACKGROUND,)),
        ),
        Fix(
            dcp.RESUME_FROM_WHOLE,
            "resume from the newest folder that has a metadata.json file",
            _FROM_WHOLE,
        ),
    ),
    offers=(
        Offer(
            "a background save",
            {"strategy": "async"},
            lambda *_: (_IN_BACKGROUND, f"{_USE}\n{snippets.AFTER_THE_LAST_STEP}"),
            lambda config: config.strategy_spec.blocks,
            f"{snippets.AFTERWARDS} {snippets.SNAPSHOT_PRICE}",
            # From 0.17 its background saves are those of nvidia-resiliency-ext, with another API.
            Needs(since={"megatron.core": "0.16"}, before={"megatron.core": "0.17"}),
        ),
    ),
)


MEGATRON = Stack(
    "megatron",
    "Megatron-Core",
    ("megatron.core",),
    tuple(_megatron_calls()),
    ADVICE,
    file_patterns=(r"(^|/)\.metadata$", r"(^|/)metadata\.json$"),
    is_sharded=True,
    syncs_unseen=True,
    commits_in_training_loop=True,
)
