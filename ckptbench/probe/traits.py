"""Note how a job has set its stack up, as far as that decides which advice holds.

A trait is only ever added, so it tells that at least one of the job's saves had it.
"""

from __future__ import annotations

import sys
from typing import Any

from .call import Frame

S3FS_CACHE, S3FS_BLOCKS = "s3fs.cache", "s3fs.blocks"
SHARDED = "sharded"
"""Each rank holds only a part of the parameters, as under FSDP."""
OWN_WRITER = "dcp.own_writer"
"""The job gives its stack a writer of its own, which may not go through fsspec."""


def note(frame: Frame, traits: dict[str, Any]) -> None:
    frame.notes.traits.update({name: "yes" for name, holds in traits.items() if holds})


def field(holder: Any, name: str) -> Any:
    """Read an instance's own attribute. A property would be the job's code."""
    return getattr(holder, "__dict__", {}).get(name)


def kind_of(value: Any) -> str:
    return type(value).__name__


def note_s3fs(frame: Frame) -> None:
    options = (field(sys.modules.get("fsspec.config"), "conf") or {}).get("s3", {})
    cache, blocks = "default_cache_type" in options, "default_block_size" in options
    note(frame, {S3FS_CACHE: cache, S3FS_BLOCKS: blocks})
