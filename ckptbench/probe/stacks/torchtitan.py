"""torchtitan's checkpoint manager, which saves through DCP."""

from __future__ import annotations

import re
from typing import Any, Iterator

from .. import readers
from ..call import COPYING, DELETING, Call, Frame, Role
from ..places import argument
from . import dcp, snippets
from .advice import IN_BUCKET, Advice, Fix, Needs, Offer, Problem
from .declaration import Stack

_MODULES = ("torchtitan.components.checkpointer.dcp", "torchtitan.components.checkpoint")
"""The second is that of the releases before 0.3."""


def _saved(frame: Frame, _result: Any) -> None:
    if step := re.search(r"step-(\d+)$", frame.place or ""):
        frame.notes.job_step = int(step[1])


def _calls() -> Iterator[Call]:
    """`save` runs at every step and waits for the save before, so its parts are wrapped."""
    manager, place = "CheckpointManager", argument(2, "checkpoint_id")
    for module in _MODULES:
        yield Call(module, f"{manager}.dcp_save", Role.SAVE, place=place, after=_saved)
        yield Call(module, f"{manager}.dcp_load", Role.LOAD, place=place, after=readers.loaded)
        yield Call(module, f"{manager}._flattened_model_states_sd", Role.BESIDE, COPYING)
        yield Call(module, f"{manager}._purge_stale_checkpoints", Role.BESIDE, DELETING)
    yield Call("torchtitan.tools.utils", "GarbageCollection.collect", Role.BESIDE)


_RENAME_DURABLY = '''
from pathlib import Path
from torch.distributed.checkpoint.filesystem import FileSystem

def rename_durably(self, path, new_path, rename=FileSystem.rename):
    """DCP commits by renaming .metadata, which it leaves in memory."""
    sync(path)
    rename(self, path, new_path)
    sync(Path(new_path).parent, Path(new_path).parent.parent)

FileSystem.rename = rename_durably
'''
_IN_BACKGROUND = 'CheckpointManager.Config(..., async_mode="async")  # or checkpoint.async_mode'

ADVICE = Advice(
    fixes=(
        Fix(
            (Problem.UNSYNCED,),
            "add `rename_durably` at the top of the training script, since DCP leaves .metadata "
            "in memory",
            (snippets.SYNC, _RENAME_DURABLY),
            Needs(lacks=(IN_BUCKET,)),
        ),
    ),
    offers=(
        Offer(
            "a background save",
            {"strategy": "async"},
            lambda *_: (_IN_BACKGROUND,),
            lambda config: config.strategy_spec.blocks,
            snippets.SNAPSHOT_PRICE,
        ),
    ),
)

TORCHTITAN = Stack(
    "torchtitan",
    "torchtitan",
    ("torchtitan",),
    tuple(_calls()),
    ADVICE,
    engine=dcp.DCP.name,
    loads_in_place=True,
)
