"""DeepSpeed's `save_checkpoint`, with its own writers."""

from __future__ import annotations

import os
import re
from typing import Any, Iterator

from .. import readers
from ..call import COPYING, WAITING, WRITING, Call, Frame, Given, Role
from ..places import argument, place_of
from ..traits import field, kind_of, note
from . import plain, snippets
from .advice import (
    UNSAFE_SAVE,
    Advice,
    Fix,
    Needs,
    Problem,
)
from .declaration import Stack
from .layouts import Folder, Layout

DEEPSPEED_WRITER, DEEPSPEED_ON_EACH_NODE = "deepspeed.writer", "deepspeed.on_each_node"


def of_deepspeed(given: Given) -> str | None:
    tag = given.get(2, "tag") or f"global_step{given.args[0].global_steps}"
    return place_of(os.path.join(given.get(1, "save_dir"), str(tag)))


def of_deepspeed_commit(given: Given) -> str | None:
    """Find the checkpoint that this rank has left to DeepSpeed's writer process, if any."""
    writer = given.args[0].checkpoint_engine
    if not (getattr(writer, "ckpt_process", None) and writer.commit_info):
        return None
    return place_of(os.path.join(writer.commit_info.save_dir, writer.commit_info.tag))


def _note_traits(frame: Frame) -> None:
    engine = frame.given.args[0]
    writers = ("FastCheckpointEngine", "DecoupledCheckpointEngine")
    traits = {
        DEEPSPEED_WRITER: kind_of(field(engine, "checkpoint_engine")) in writers,
        DEEPSPEED_ON_EACH_NODE: field(field(engine, "_config"), "use_node_local_storage"),
    }
    note(frame, traits)


def deepspeed_saved(frame: Frame, _result: Any) -> None:
    engine = frame.given.args[0]
    frame.notes.job_step = int(engine.global_steps)
    frame.notes.is_pending = of_deepspeed_commit(frame.given) is not None
    _note_traits(frame)


def deepspeed_opened(frame: Frame, writer: Any) -> None:
    """A writer that shares a file with other ranks adds its number to the name."""
    place = place_of(writer.file_path())
    if place:
        frame.notes.files[place] = 0


def deepspeed_wrote(frame: Frame, _result: Any) -> None:
    state = frame.given.get(1, "state_dict")
    for place in list(frame.notes.files):
        if frame.place and place.startswith(frame.place):
            readers.note_file(frame.notes, place, readers.size_of(None, place), state)


def deepspeed_committed(frame: Frame, _result: Any) -> None:
    frame.notes.event["completes"] = frame.place


def _deepspeed_calls(module: str = "deepspeed.runtime.engine") -> Iterator[Call]:
    engine = "DeepSpeedEngine"
    yield Call(
        module,
        f"{engine}.save_checkpoint",
        Role.SAVE,
        place=of_deepspeed,
        after=deepspeed_saved,
        is_essential=True,
    )
    yield Call(module, f"{engine}.save_16bit_model", Role.EXPORT, place=argument(1, "save_dir"))
    yield Call(module, f"{engine}._zero3_consolidated_16bit_state_dict", Role.BESIDE, COPYING)
    yield Call(module, f"{engine}._checkpoint_tag_validation", Role.PART, WAITING)
    yield Call(module, f"{engine}.load_checkpoint", Role.LOAD, place=argument(1, "load_dir"))
    yield Call(module, f"{engine}._configure_optimizer", Role.WORKER)
    # ZeRO steps its inner optimizer once for each group of parameters.
    yield Call(module, f"{engine}._take_model_step", Role.STEP)


def _deepspeed_writer_calls(runtime: str = "deepspeed.runtime") -> Iterator[Call]:
    """The calls of a job whose config has a `writer` under `checkpoint`."""
    yield Call(
        f"{runtime}.checkpoint_engine.fast_checkpoint_engine",
        "FastCheckpointEngine.save",
        Role.SAVE,
        WRITING,
        argument(2, "path"),
        needs_place=True,
        after=deepspeed_wrote,
    )
    yield Call(
        f"{runtime}.model_checkpointing.writer_factory",
        "CheckpointWriterFactory.create_writer",
        Role.PART,
        WRITING,
        after=deepspeed_opened,
    )
    yield Call("deepspeed.io.base_file_writer", "BaseFileWriter.save", Role.WORKER, WRITING)
    yield Call("deepspeed.io.fast_file_writer", "FastFileWriter.save", Role.WORKER, WRITING)
    yield Call(
        f"{runtime}.engine",
        "DeepSpeedEngine._commit_decoupled_checkpoint",
        Role.WAIT,
        WRITING,
        of_deepspeed_commit,
        needs_place=True,
        after=deepspeed_committed,
    )


_SAVE_DURABLY = """
from pathlib import Path

def save_durably(engine, folder, **options):
    if type(engine.checkpoint_engine).__name__ != "TorchCheckpointEngine":
        raise ValueError("a `writer` in DeepSpeed's config may still write after the sync")
    tag = f"global_step{engine.global_steps}"
    engine.save_checkpoint(folder, tag, save_latest=False, **options)
    sync_together(Path(folder, tag))
    if engine.global_rank == 0:
        replace_text(Path(folder, "latest"), tag)
    wait_for_all_ranks()

save_durably(engine, ...)  # in place of engine.save_checkpoint(...)
"""

NO_WRITER = Fix(
    (*UNSAFE_SAVE, Problem.SAME_FILE),
    'take "writer" out of "checkpoint" in DeepSpeed\'s config',
    needs=Needs((DEEPSPEED_WRITER,)),
)

ADVICE = Advice(
    fixes=(
        NO_WRITER,
        Fix(
            UNSAFE_SAVE,
            "save with `save_durably`, which gives each checkpoint a tag of its own, and writes "
            "`latest` only once the files are synced",
            (*snippets.SYNC_TOGETHER, snippets.REPLACE_TEXT, _SAVE_DURABLY),
        ),
        Fix(
            (Problem.NO_RESUME, Problem.PICKS_OLDER),
            "call `load_checkpoint` on the same folder, with no tag, before the first step",
        ),
        Fix(
            (Problem.NO_OPTIMIZER,),
            "load the optimizer's state too",
            ("engine.load_checkpoint(..., load_optimizer_states=True, load_module_only=False)",),
        ),
        plain.SEED_EACH_STEP,
        plain.STATEFUL_LOADER,
        Fix(
            (Problem.LOSES_SCHEDULE,),
            "give the scheduler to `deepspeed.initialize` as `lr_scheduler`, which then steps and "
            "saves it",
        ),
        Fix(
            (Problem.SAME_FILE,),
            'turn "use_node_local_storage" off, since the hosts share the folder',
            needs=Needs((DEEPSPEED_ON_EACH_NODE,)),
        ),
    )
)


_MODEL, _OPTIMIZER = r"[^/]*mp_rank_\d+_model_states\.pt", r"[^/]*mp_rank_\d+_optim_states\.pt"


def _needs(folder: Folder) -> Iterator[str]:
    """Each file of the model's state tells how many ranks there were."""
    models = folder.matching(_MODEL)
    if not models:
        yield "mp_rank_00_model_states.pt"
        return
    first = models[0]
    for_each_host = folder.value(first, "ds_config", "checkpoint", "use_node_local_storage")
    if for_each_host or folder.count(first, "ds_config", "zero_optimization", "mics_shard_size"):
        return
    replicas, parts = (folder.count(first, key) or 1 for key in ("dp_world_size", "mp_world_size"))
    optimizers = folder.matching(rf"(bf16_)?zero_pp_rank_{_OPTIMIZER}")
    has_zero = optimizers or folder.value(first, "param_shapes")
    is_bf16 = folder.value(first, "ds_config", "bf16", "enabled")
    prefix = "bf16_" if (optimizers[0].startswith("bf16_") if optimizers else is_bf16) else ""
    for part in range(parts):
        if not first.startswith("zero_pp_rank_"):
            yield f"mp_rank_{part:02}_model_states.pt"
        for replica in range(replicas):
            rank = f"zero_pp_rank_{replica}_mp_rank_{part:02}"
            if first.startswith("zero_pp_rank_"):
                yield f"{rank}_model_states.pt"
            if has_zero:
                yield f"{prefix}{rank}_optim_states.pt"


def _pointer(name: str) -> str | None:
    """These are the default tag and Lightning's. A job with its own tags may load by those."""
    return "latest" if re.fullmatch(r"global_step\d+|checkpoint", name) else None


DEEPSPEED = Stack(
    "deepspeed",
    "DeepSpeed",
    ("deepspeed",),
    (*_deepspeed_calls(), *_deepspeed_writer_calls()),
    ADVICE,
    file_patterns=(r"mp_rank_\d+_model_states\.pt$", r"zero_pp_rank_\d+.*optim_states\.pt$"),
    layout=Layout(
        lambda folder: folder.has(f"{_MODEL}|{_OPTIMIZER}"),
        _needs,
        counted=f"{_MODEL}|{_OPTIMIZER}",
        pointer=_pointer,
    ),
    inner_files=r"_states\.pt$",
    weights_ending="_model_states.pt",
    commits_in_training_loop=True,
)
