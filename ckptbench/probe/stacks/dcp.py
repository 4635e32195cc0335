"""`torch.distributed.checkpoint`, or DCP."""

from __future__ import annotations

import sys
from importlib.util import find_spec
from typing import Any, Iterator

from .. import process, readers
from ..call import COPYING, WAITING, WRITING, Call, Frame, Given, Role
from ..places import place_of
from ..tensors import layout_of_plan
from ..traits import OWN_WRITER, field, kind_of, note, note_s3fs
from . import plain, s3fs, snippets
from .advice import (
    IN_BACKGROUND,
    IN_BUCKET,
    TUNING,
    Advice,
    Code,
    Fix,
    Needs,
    Offer,
    Problem,
    Settings,
    Setup,
)
from .declaration import Observed, Stack
from .layouts import Folder, Layout

DCP_CALLED, DCP_WHOLE_GROUP = "dcp.called", "dcp.whole_group"
DCP_OWN_PLANNER = "dcp.own_planner"
DCP_OWN_STAGER, DCP_PLAN_CACHE = "dcp.own_stager", "dcp.plan_cache"
MAIN_GUARD = "main_guard"
"""The main script tests `__name__`, so a spawned process can import it."""


def of_dcp(given: Given) -> str | None:
    storage = given.get(1, "storage_writer") or given.get(None, "storage_reader")
    named = given.get(None, "checkpoint_id") or getattr(storage, "checkpoint_id", None)
    return place_of(named or getattr(storage, "path", None))


def of_dcp_writer(given: Given) -> str | None:
    return place_of(given.args[0].path)


def _note_traits(frame: Frame) -> None:
    if frame.call.attribute == "save_state_dict":  # It has none of the options.
        return
    options, distributed = frame.given.kwargs, process.distributed()
    writer, planner = options.get("storage_writer"), options.get("planner")
    group = options.get("process_group")
    is_whole = distributed and (group is None or group.size() == distributed.get_world_size())
    is_alone = options.get("no_dist") or options.get("use_collectives") is False
    traits = {
        DCP_CALLED: True,
        DCP_WHOLE_GROUP: is_whole and not is_alone and not frame.notes.event["in_background"],
        OWN_WRITER: writer is not None and not _is_usual_writer(writer),
        DCP_OWN_PLANNER: planner is not None,
        DCP_PLAN_CACHE: field(planner, "_enable_plan_caching"),
        DCP_OWN_STAGER: options.get("async_stager") is not None
        or field(writer, "cache_staged_state_dict"),
        MAIN_GUARD: _has_main_guard(),
    }
    note(frame, traits)
    note_s3fs(frame)


def _is_usual_writer(writer: Any) -> bool:
    """Tell whether it differs from DCP's default in no more than its threads."""
    if kind_of(writer) != "FileSystemWriter" or field(field(writer, "transforms"), "extensions"):
        return False
    if field(field(writer, "serialization_format"), "_name_") not in (None, "TORCH_SAVE"):
        return False
    flags = ("single_file_per_rank", "sync_files", "overwrite")
    return all(field(writer, flag) is not False for flag in flags)


def _has_main_guard() -> bool:
    caller: Any = sys._getframe()
    while caller:
        if caller.f_code.co_name == "<module>" and caller.f_globals.get("__name__") == "__main__":
            return "__main__" in caller.f_code.co_consts
        caller = caller.f_back
    return False


def dcp_saved(frame: Frame, _result: Any) -> None:
    readers.note_signature(frame, frame.given.get(0, "state_dict"))
    _note_traits(frame)


def dcp_started(frame: Frame, response: Any) -> None:
    frame.notes.is_pending = True
    frame.notes.future = response
    dcp_saved(frame, response)


def dcp_planned(frame: Frame, _result: Any) -> None:
    layout = layout_of_plan(frame.given.get(1, "plan"), frame.notes.trained_bytes)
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


def _dcp_calls(package: str = "torch.distributed.checkpoint") -> Iterator[Call]:
    saver, files = f"{package}.state_dict_saver", f"{package}.filesystem"
    loader = f"{package}.state_dict_loader"
    place, of_writer = of_dcp, of_dcp_writer
    for name in ("save", "save_state_dict"):  # torch 2.1 has only the second.
        yield Call(saver, name, Role.SAVE, place=place, after=dcp_saved, is_essential=True)
    yield Call(saver, "async_save", Role.SAVE, COPYING, place, after=dcp_started)
    for name in ("load", "load_state_dict"):
        yield Call(loader, name, Role.LOAD, place=place, after=readers.loaded)
    for writer in ("_FileSystemWriter", "FileSystemWriter"):  # The first is the base from 2.4 on.
        write = f"{writer}.write_data"
        yield Call(files, write, Role.PART, WRITING, of_writer, after=dcp_wrote)
        yield Call(files, f"{writer}.finish", Role.PART, WRITING)
    yield Call(files, "_write_files_from_queue", Role.WORKER, WRITING)
    for name in ("gather_object", "scatter_object", "broadcast_object", "all_gather_object"):
        yield Call(f"{package}.utils", f"_DistWrapper.{name}", Role.PART, WAITING)
    for name in ("state_dict", "model_state_dict", "optimizer_state_dict"):
        yield Call(f"{package}.state_dict", f"get_{name}", Role.BESIDE, COPYING)
        yield Call(f"{package}.state_dict", f"set_{name}", Role.APPLY)


_CONNECTOR = "s3torchconnector"
_WITH_CONNECTOR = """
from s3torchconnector.dcp import S3StorageReader, S3StorageWriter

dcp.save(..., storage_writer=S3StorageWriter(region, path))  # or async_save
dcp.load(..., storage_reader=S3StorageReader(region, path))
"""
_THREADS = '''
from {module} import {writer}

class CheckedWriter({writer}):
    """DCP loses the error of a writer thread, and commits without that thread's file."""

    def write_data(self, plan, planner):
        written = super().write_data(plan, planner)
        if len(written.wait()) != len(plan.items):
            raise OSError("a writer thread of DCP failed")
        return written

dcp.save(..., storage_writer=CheckedWriter({place}, thread_count={count}))  # or async_save
'''
_MADE_DURABLE = '''
from pathlib import Path
from torch.distributed.checkpoint import FileSystemWriter
from torch.distributed.checkpoint.filesystem import FileSystem

class DurableFiles(FileSystem):
    def rename(self, path, new_path):
        sync(path)
        super().rename(path, new_path)
        sync(Path(new_path).parent, Path(new_path).parent.parent)

def made_durable(writer):
    """DCP commits by renaming .metadata, which it leaves in memory."""
    if type(getattr(writer, "fs", None)) is FileSystem:
        writer.fs = DurableFiles()
    return writer
'''
_USE_DURABLE = "dcp.async_save(..., storage_writer=made_durable(FileSystemWriter(path)))"
_PLAN_CACHE = """
from torch.distributed.checkpoint import DefaultSavePlanner

dcp.save(..., planner=DefaultSavePlanner(enable_plan_caching=True))  # or async_save
"""
_IN_BACKGROUND = '''
import functools
import torch.distributed as dist
import torch.distributed.checkpoint as dcp

@functools.lru_cache(maxsize=None)
def group_for_saves(group):
    """Make it once. On the training's own group, the two would mix up their collectives."""
    ranks = dist.get_process_group_ranks(group or dist.group.WORLD)
    return dist.new_group(ranks, backend="gloo", use_local_synchronization=group is not None)

def save_in_background(state_dict, afterwards, process_group=None, **options):
    finish_save()
    if dist.is_initialized() and not options.get("no_dist"):
        process_group = group_for_saves(process_group)
    writer = options.pop("storage_writer", None)
    if writer is None and "://" not in str(options["checkpoint_id"]):
        writer = FileSystemWriter(options["checkpoint_id"])
    options.update(storage_writer=made_durable(writer), process_group=process_group)
    pending_saves.append((dcp.async_save(state_dict, **options), afterwards))
'''
_USE = (
    "save_in_background(..., afterwards=afterwards)  # in place of dcp.save(...) and afterwards()"
)
_PROCESS = """
from torch.distributed.checkpoint.state_dict_saver import AsyncCheckpointerType

dcp.async_save(..., async_checkpointer_type=AsyncCheckpointerType.PROCESS)
"""
_STAGER = """
from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions

staging_options = StagingOptions(
    use_pinned_memory={on_gpu},
    use_shared_memory={shares},
    use_async_staging=False,
    use_non_blocking_copy={on_gpu},
)
stager = DefaultStager(staging_options)

dcp.async_save(..., async_stager=stager)
"""


def _with_threads(config: Settings, _: Setup) -> Code:
    module, writer, place = "torch.distributed.checkpoint", "FileSystemWriter", "path"
    if config.client == _CONNECTOR:
        module, writer, place = "s3torchconnector.dcp", "S3StorageWriter", "region, path"
    elif not config.store_kind.is_file_system:
        # A stream with no descriptor would make DCP sync every file system of the host.
        module, writer = f"{module}._fsspec_filesystem", "FsspecWriter"
        place = "path, sync_files=False"
    return (_THREADS.format(module=module, writer=writer, place=place, count=config.dcp_threads),)


def _threads(count: int, has: tuple[str, ...] = (), lacks: tuple[str, ...] = ()) -> Offer:
    """A job's trials are long, so it tries fewer counts, and ones that lie further apart."""
    return Offer(
        f"{count} writer threads",
        {"dcp_threads": count},
        _with_threads,
        lambda config: config.dcp_threads < count,
        f"Each rank then writes {count} files.",
        Needs((DCP_CALLED, *has), (OWN_WRITER, *lacks), {"torch": "2.7"}),
    )


def _with_stager(config: Settings, _: Setup) -> Code:
    on_gpu, shares = config.device == "cuda", config.strategy_spec.needs_process
    return (_STAGER.format(on_gpu=on_gpu, shares=shares),)


RESUME_FROM_WHOLE = (Problem.SORTS_AS_TEXT, Problem.NO_RESUME)
_DELETES = (Problem.DELETES_EARLY, Problem.LOSES_TRACK)

ADVICE = Advice(
    fixes=(
        # DCP calls fsync on `.metadata` before it has flushed that, and never on a folder.
        plain.SAVE_TOGETHER._replace(problems=(Problem.UNSYNCED,)),
        Fix(
            (Problem.UNSYNCED,),
            "save with a writer from `made_durable`, since DCP's own leaves .metadata in memory",
            (snippets.SYNC, _MADE_DURABLE, _USE_DURABLE),
            Needs((IN_BACKGROUND,), (IN_BUCKET, OWN_WRITER)),
        ),
        Fix(
            _DELETES,
            "delete the older checkpoint only after `dcp.save` has returned",
            needs=Needs(lacks=(IN_BACKGROUND,)),
        ),
        Fix(
            _DELETES,
            "delete the older checkpoint only after `result()` of the newer save has returned",
            needs=Needs(has=(IN_BACKGROUND,)),
        ),
        plain.RESUME_FROM_LATEST,
        Fix((Problem.OVERWRITES,), "give each save a `checkpoint_id` of its own"),
        Fix(
            (*RESUME_FROM_WHOLE, Problem.OVERWRITES),
            "resume from the newest folder that has a .metadata file",
            snippets.resume_from_newest("step-*/.metadata"),
        ),
        Fix(
            (Problem.NO_OPTIMIZER,),
            "save both results of `get_state_dict`, and give both to `set_state_dict`",
        ),
        plain.LIST_TO_DELETE,
        plain.LOAD_ALL,
        *plain.SAME_RUN,
        Fix(
            (Problem.WRONG_STATE,),
            "put the rank into the key of any plain tensor that differs between ranks, since DCP "
            "stores only one tensor for each key",
        ),
    ),
    offers=(
        Offer(
            "AWS's connector",
            {"client": _CONNECTOR},
            lambda *_: (_WITH_CONNECTOR,),
            lambda config: s3fs.uses_s3fs(config) and bool(find_spec(_CONNECTOR)),
            "The job needs s3torchconnector[dcp]. For a store other than AWS's, set "
            "AWS_ENDPOINT_URL.",
            Needs((DCP_CALLED,), (OWN_WRITER,), {"torch": "2.7"}),
            improves=("stall_s", "load_s"),
        ),
        _threads(2, has=(TUNING,)),
        _threads(4),
        _threads(8, has=(TUNING,)),
        _threads(16, lacks=(TUNING,)),
        Offer(
            "the plan cache",
            {"dcp_plan_cache": True},
            lambda *_: (_PLAN_CACHE,),
            lambda config: not config.dcp_plan_cache,
            needs=Needs((DCP_CALLED,), (DCP_OWN_PLANNER,), {"torch": "2.7"}),
        ),
        Offer(
            "a background save",
            {"strategy": "async"},
            lambda *_: (
                snippets.SYNC,
                _MADE_DURABLE,
                snippets.FINISH_SAVE,
                _IN_BACKGROUND,
                f"{_USE}\n{snippets.AFTER_THE_LAST_STEP}",
            ),
            lambda config: config.strategy_spec.blocks,
            f"{snippets.AT_THE_NEXT_SAVE} {snippets.SNAPSHOT_PRICE}",
            # In torch 2.4 it copies no tensor that is in host memory, and writes it as it changes.
            Needs(since={"torch": "2.7"}),
        ),
        Offer(
            "a writer process",
            {"strategy": "async-process"},
            lambda *_: (_PROCESS,),
            lambda config: config.strategy == "async",
            "The first save takes seconds longer, and the copy needs room in /dev/shm.",
            Needs(
                (DCP_CALLED, DCP_WHOLE_GROUP, MAIN_GUARD),
                (OWN_WRITER, DCP_OWN_STAGER),
                {"torch": "2.7"},
            ),
        ),
        Offer(
            "a reused stager",
            {"dcp_stager": "reused"},
            _with_stager,
            lambda config: not config.strategy_spec.blocks and config.dcp_stager == "fresh",
            "The copy stays in host memory between saves, so wait for each save before the next.",
            # In torch 2.11 a stager closes itself after each use.
            Needs((DCP_CALLED,), (OWN_WRITER, DCP_OWN_STAGER), {"torch": "2.13"}),
        ),
        *s3fs.OFFERS,
    ),
    usual_traits=(DCP_CALLED, DCP_WHOLE_GROUP, MAIN_GUARD),
)


def _replay_settings(job: Observed) -> dict[str, str | float | bool]:
    files = min(job.files_by_rank) - (len(job.files_by_rank) == 1)  # One is `.metadata`.
    settings: dict[str, str | float | bool] = {"dcp_threads": max(files, 1)}
    if DCP_PLAN_CACHE in job.traits:
        settings["dcp_plan_cache"] = True
    if DCP_OWN_STAGER in job.traits:
        settings["dcp_stager"] = "reused"
    return settings


DCP_FILES = r"[^/]*\.distcp|(__\d+)?\.metadata"


def _needs(folder: Folder) -> Iterator[str]:
    """With `use_collectives=False`, each rank writes metadata of its own."""
    if ".metadata" in folder.files or not folder.has(r"__\d+\.metadata"):
        yield ".metadata"
    else:
        ranks = len(list(folder.numbered("__{}_0.distcp")))
        yield from folder.numbered("__{}.metadata", ranks)


DCP = Stack(
    "dcp",
    "DCP",
    ("s3torchconnector",),
    tuple(_dcp_calls()),
    ADVICE,
    file_patterns=(r"(^|/)\.metadata$", r"\.distcp$"),
    layout=Layout(
        lambda folder: folder.has(DCP_FILES), _needs, counted=DCP_FILES, is_complete_list=True
    ),
    replay_settings=_replay_settings,
    is_sharded=True,
    loads_in_place=True,
)


FUTURE_WAIT = Call("concurrent.futures", "Future.result", Role.WAIT, WRITING, stack=DCP.name)
