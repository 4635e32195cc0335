"""Note how a job has set its stack up, as far as that decides which advice holds.

A trait is only ever added, so it tells that at least one of the job's saves had it.
"""

from __future__ import annotations

import sys
from typing import Any

from . import process
from .call import Frame

MAIN_GUARD = "main_guard"
"""The main script tests `__name__`, so a spawned process can import it."""
S3FS_CACHE, S3FS_BLOCKS = "s3fs.cache", "s3fs.blocks"

DCP_CALLED, DCP_WHOLE_GROUP = "dcp.called", "dcp.whole_group"
DCP_OWN_WRITER, DCP_OWN_PLANNER = "dcp.own_writer", "dcp.own_planner"
DCP_OWN_STAGER, DCP_PLAN_CACHE = "dcp.own_stager", "dcp.plan_cache"

TRAINER_KEEPS_BEST, TRAINER_KEEPS_TOO_FEW = "trainer.keeps_best", "trainer.keeps_too_few"
TRAINER_ONLY_MODEL, TRAINER_ON_EACH_NODE = "trainer.only_model", "trainer.on_each_node"

LIGHTNING_TRAINER, LIGHTNING_WEIGHTS_ONLY = "lightning.trainer", "lightning.weights_only"
LIGHTNING_LAST, LIGHTNING_LINK = "lightning.save_last", "lightning.save_last_link"
LIGHTNING_ASYNC_IO, LIGHTNING_OWN_IO = "lightning.async_io", "lightning.own_io"
LIGHTNING_OLD_NAME = "lightning.old_name"
"""It imports `pytorch_lightning`, whose Trainer takes no class from `lightning`."""
LIGHTNING_OWN_SAVE = "lightning.own_save"
"""Its strategy has a `save_checkpoint` of its own, which may pass any CheckpointIO by."""

DEEPSPEED_WRITER, DEEPSPEED_ON_EACH_NODE = "deepspeed.writer", "deepspeed.on_each_node"
ACCELERATE_NAMES = "accelerate.automatic_naming"


def _note(frame: Frame, traits: dict[str, Any]) -> None:
    frame.notes.traits.update({name: "yes" for name, holds in traits.items() if holds})


def _field(holder: Any, name: str) -> Any:
    """Read an instance's own attribute. A property would be the job's code."""
    return getattr(holder, "__dict__", {}).get(name)


def _kind(value: Any) -> str:
    return type(value).__name__


def of_s3fs(frame: Frame) -> None:
    options = (_field(sys.modules.get("fsspec.config"), "conf") or {}).get("s3", {})
    cache, blocks = "default_cache_type" in options, "default_block_size" in options
    _note(frame, {S3FS_CACHE: cache, S3FS_BLOCKS: blocks})


def of_dcp(frame: Frame) -> None:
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
        DCP_OWN_WRITER: writer is not None and not _is_usual_writer(writer),
        DCP_OWN_PLANNER: planner is not None,
        DCP_PLAN_CACHE: _field(planner, "_enable_plan_caching"),
        DCP_OWN_STAGER: options.get("async_stager") is not None
        or _field(writer, "cache_staged_state_dict"),
        MAIN_GUARD: _has_main_guard(),
    }
    _note(frame, traits)
    of_s3fs(frame)


def _is_usual_writer(writer: Any) -> bool:
    """Tell whether it differs from DCP's default in no more than its threads."""
    if _kind(writer) != "FileSystemWriter" or _field(_field(writer, "transforms"), "extensions"):
        return False
    if _field(_field(writer, "serialization_format"), "_name_") not in (None, "TORCH_SAVE"):
        return False
    flags = ("single_file_per_rank", "sync_files", "overwrite")
    return all(_field(writer, flag) is not False for flag in flags)


def _has_main_guard() -> bool:
    caller: Any = sys._getframe()
    while caller:
        if caller.f_code.co_name == "<module>" and caller.f_globals.get("__name__") == "__main__":
            return "__main__" in caller.f_code.co_consts
        caller = caller.f_back
    return False


def of_trainer(frame: Frame) -> None:
    args = _field(frame.given.args[0], "args")
    keeps_best, limit = _field(args, "metric_for_best_model"), _field(args, "save_total_limit")
    traits = {
        TRAINER_KEEPS_BEST: keeps_best,
        TRAINER_KEEPS_TOO_FEW: limit and 0 < limit < (3 if keeps_best else 2),
        TRAINER_ONLY_MODEL: _field(args, "save_only_model"),
        TRAINER_ON_EACH_NODE: _field(args, "save_on_each_node"),
    }
    _note(frame, traits)


def of_lightning(frame: Frame) -> None:
    trainer = frame.given.args[0]
    strategy = _field(_field(trainer, "_accelerator_connector"), "strategy")
    savers = [kind.__name__ for kind in type(strategy).__mro__ if "save_checkpoint" in vars(kind)]
    plugin = _field(strategy, "_checkpoint_io")
    is_async = _kind(plugin) == "AsyncCheckpointIO"
    if is_async:
        plugin = _field(plugin, "_checkpoint_io")
    lasts = [_field(callback, "save_last") for callback in _field(trainer, "callbacks")]
    traits = {
        LIGHTNING_TRAINER: True,
        LIGHTNING_OLD_NAME: frame.call.module.startswith("pytorch_lightning"),
        LIGHTNING_OWN_SAVE: savers != ["Strategy"],
        LIGHTNING_ASYNC_IO: is_async,
        LIGHTNING_OWN_IO: plugin is not None and _kind(plugin) != "TorchCheckpointIO",
        LIGHTNING_LAST: True in lasts,
        LIGHTNING_LINK: "link" in lasts,
        LIGHTNING_WEIGHTS_ONLY: frame.given.get(2, "weights_only"),
    }
    _note(frame, traits)
    of_s3fs(frame)


def of_deepspeed(frame: Frame) -> None:
    engine = frame.given.args[0]
    writers = ("FastCheckpointEngine", "DecoupledCheckpointEngine")
    traits = {
        DEEPSPEED_WRITER: _kind(_field(engine, "checkpoint_engine")) in writers,
        DEEPSPEED_ON_EACH_NODE: _field(_field(engine, "_config"), "use_node_local_storage"),
    }
    _note(frame, traits)


def of_accelerate(frame: Frame) -> None:
    project = _field(frame.given.args[0], "project_configuration")
    _note(frame, {ACCELERATE_NAMES: _field(project, "automatic_checkpoint_naming")})
