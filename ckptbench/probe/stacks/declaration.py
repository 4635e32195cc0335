"""All that is particular to one training stack. Other code asks this, and compares no name."""

from __future__ import annotations

from typing import Callable, Collection, Mapping, NamedTuple, Sequence

from ..call import Call
from .advice import Advice
from .layouts import Layout, Registry


class Observed(NamedTuple):
    """What a recording tells of how a job saves."""

    traits: Collection[str]
    files_by_rank: Sequence[int]
    writes_twice: bool


class Stack(NamedTuple):
    name: str
    """Also the name of its engine, if it has one."""
    title: str
    packages: tuple[str, ...]
    calls: tuple[Call, ...]
    advice: Advice

    file_patterns: tuple[str, ...] = ()
    """A checkpoint is its work if each of these matches one of the files."""
    layout: Layout | None = None
    """The files that each of its checkpoints must have."""
    registry: Registry | None = None
    inner_files: str | None = None
    """It matches all files of a folder that it writes inside another stack's checkpoint."""
    weights_ending: str | None = None
    """That of its own files of the weights. Two such stacks in one save write them twice."""
    engine: str | None = None
    """If it has no engine of its own, that of the stack whose save it makes."""
    replay_settings: Callable[[Observed], Mapping[str, str | float | bool]] = lambda _: {}
    """The options with which its engine saves as a recorded job did."""

    is_plain: bool = False
    """It only writes and reads files, so the job's own code makes a checkpoint of them."""
    only_moves_files: bool = False
    """It uploads and downloads the files that the job's other calls write and read."""
    is_sharded: bool = False
    """Its ranks write the shards of one set of tensors, and it syncs them."""
    syncs_unseen: bool = False
    """It syncs its files in processes that report nothing."""
    renames_unseen: bool = False
    """It writes under a temporary name and then renames the file, in native code."""
    commits_in_training_loop: bool = False
    """Its background saves end with a call of the training loop, and not with their last file."""
    loads_in_place: bool = False
    """Its load fills the job's own tensors, so no `load_state_dict` need follow."""
