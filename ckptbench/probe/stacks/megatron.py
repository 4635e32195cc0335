"""Megatron-Core's `dist_checkpointing`."""

from __future__ import annotations

import re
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
from .layouts import Folder, Layout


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
    # With --async-save, Megatron-LM's formats `torch_dcp` and `fsdp_dtensor` begin here.
    for module in (f"{package}.strategies.state_dict_saver", f"{resiliency}.state_dict_saver"):
        plan = "save_state_dict_async_plan"
        yield Call(module, plan, Role.SAVE, COPYING, dcp.of_dcp, after=megatron_saved)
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
        *plain.SAME_RUN,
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
            (Problem.PICKS_TORN, *dcp.RESUME_FROM_WHOLE),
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


_RANK_FILE = r"mp_rank_[\d_]+/(model_optim_rng|distrib_optim)\.pt"


def _wrote(folder: Folder) -> bool:
    has_own_file = "metadata.json" in folder.files or "common.pt" in folder.files
    return (has_own_file and folder.has(dcp.DCP_FILES)) or folder.has(_RANK_FILE)


def _needs(folder: Folder) -> Iterator[str]:
    if rank_files := folder.matching(_RANK_FILE):
        yield from _rank_files(folder, rank_files)
        return
    yield "metadata.json"
    # From 0.19 the common state is one of DCP's items.
    keys = folder.value(".metadata", "state_dict_metadata")
    has_it_inside = not keys or any(str(key).startswith("common_state") for key in keys)
    if not has_it_inside and folder.value("metadata.json", "sharded_backend"):
        yield "common.pt"


def _rank_files(folder: Folder, present: list[str]) -> Iterator[str]:
    """The older format has a folder for each tensor-parallel rank, stage and group of experts."""
    yield from (f"{name.partition('/')[0]}/model_optim_rng.pt" for name in present)
    kinds = ("tensor_model_parallel_size", "pipeline_model_parallel_size")
    parts, stages = (folder.count(present[-1], "args", kind) for kind in kinds)
    if folder.count(present[-1], "args", "expert_model_parallel_size") <= 1:
        for part in range(parts):
            for stage in range(stages):
                ending = f"_{stage:03}" if stages > 1 else ""
                yield f"mp_rank_{part:02}{ending}/model_optim_rng.pt"


def _tracker(name: str) -> str | None:
    """Megatron-LM names its folders so, and starts over without its tracker."""
    return "latest_checkpointed_iteration.txt" if re.fullmatch(r"iter_\d{7}", name) else None


MEGATRON = Stack(
    "megatron",
    "Megatron-Core",
    ("megatron.core",),
    tuple(_megatron_calls()),
    ADVICE,
    file_patterns=(r"(^|/)\.metadata$", r"(^|/)metadata\.json$"),
    layout=Layout(_wrote, _needs, counted=_RANK_FILE, pointer=_tracker),
    is_sharded=True,
    syncs_unseen=True,
    commits_in_training_loop=True,
)
