"""Advice for a job that calls `torch.distributed.checkpoint` itself."""

from ckptbench.advice import plain, s3fs, snippets
from ckptbench.advice.declaration import (
    IN_BACKGROUND,
    IN_BUCKET,
    Advice,
    Code,
    Fix,
    Needs,
    Offer,
    Problem,
    Setup,
)
from ckptbench.planning.config import Config
from ckptbench.probe.traits import (
    DCP_CALLED,
    DCP_OWN_PLANNER,
    DCP_OWN_STAGER,
    DCP_OWN_WRITER,
    DCP_WHOLE_GROUP,
    MAIN_GUARD,
)
from ckptbench.specs.stores import S3, client_for

_CONNECTOR = client_for(S3, "s3torchconnector")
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


def _with_threads(config: Config, _: Setup) -> Code:
    module, writer, place = "torch.distributed.checkpoint", "FileSystemWriter", "path"
    if config.client == _CONNECTOR.name:
        module, writer, place = "s3torchconnector.dcp", "S3StorageWriter", "region, path"
    elif not config.store_kind.is_file_system:
        # A stream with no descriptor would make DCP sync every file system of the host.
        module, writer = f"{module}._fsspec_filesystem", "FsspecWriter"
        place = "path, sync_files=False"
    return (_THREADS.format(module=module, writer=writer, place=place, count=config.dcp_threads),)


def _threads(count: int) -> Offer:
    return Offer(
        f"{count} writer threads",
        {"dcp_threads": count},
        _with_threads,
        lambda config: config.dcp_threads < count,
        f"Each rank then writes {count} files.",
        Needs((DCP_CALLED,), (DCP_OWN_WRITER,), {"torch": "2.7"}),
    )


def _with_stager(config: Config, _: Setup) -> Code:
    on_gpu, shares = config.device == "cuda", config.strategy_spec.needs_process
    return (_STAGER.format(on_gpu=on_gpu, shares=shares),)


RESUME_FROM_WHOLE = (Problem.PICKS_TORN, Problem.PICKS_OLDER, Problem.NO_RESUME)
_DELETES = (Problem.DELETES_EARLY, Problem.LOSES_TRACK)

ADVICE = Advice(
    fixes=(
        # DCP calls fsync on `.metadata` before it has flushed that, and never on a folder.
        plain.SAVE_TOGETHER._replace(problems=(Problem.UNSYNCED,)),
        Fix(
            (Problem.UNSYNCED,),
            "save with a writer from `made_durable`, since DCP's own leaves .metadata in memory",
            (snippets.SYNC, _MADE_DURABLE, _USE_DURABLE),
            Needs((IN_BACKGROUND,), (IN_BUCKET, DCP_OWN_WRITER)),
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
        plain.LOAD_ALL,
        Fix(
            (Problem.WRONG_STATE,),
            "put the rank into the key of any plain tensor that differs between ranks, since DCP "
            "stores only one tensor for each key",
        ),
    ),
    offers=(
        Offer(
            "AWS's connector",
            {"client": _CONNECTOR.name},
            lambda *_: (_WITH_CONNECTOR,),
            lambda config: s3fs.uses_s3fs(config) and _CONNECTOR.is_installed,
            "The job needs s3torchconnector[dcp]. For a store other than AWS's, set "
            "AWS_ENDPOINT_URL.",
            Needs((DCP_CALLED,), (DCP_OWN_WRITER,), {"torch": "2.7"}),
            improves=("stall_s", "load_s"),
        ),
        _threads(4),
        _threads(16),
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
                (DCP_OWN_WRITER, DCP_OWN_STAGER),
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
            Needs((DCP_CALLED,), (DCP_OWN_WRITER, DCP_OWN_STAGER), {"torch": "2.13"}),
        ),
        *s3fs.OFFERS,
    ),
    usual_traits=(DCP_CALLED, DCP_WHOLE_GROUP, MAIN_GUARD),
)
