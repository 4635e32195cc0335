"""Find where a call writes or reads, from its arguments."""

from __future__ import annotations

import io
import os
from typing import Any, Callable

from .call import Given


def is_url(place: str) -> bool:
    return "://" in place


def place_of(target: Any) -> str | None:
    """Give the absolute path or the URL of a path or an open file. Memory and pipes have none."""
    if target is None or isinstance(target, io.BytesIO):
        return None
    if isinstance(target, (str, bytes, os.PathLike)):
        return _absolute(os.fsdecode(target))
    if hasattr(target, "fs") and hasattr(target, "path"):  # fsspec
        return _absolute(target.fs.unstrip_protocol(target.path))
    if hasattr(target, "bucket") and hasattr(target, "key"):  # AWS's connector
        return f"s3://{target.bucket}/{target.key}"
    try:
        return path_of_descriptor(target.fileno())
    except (AttributeError, OSError, ValueError):
        return None


def path_of_descriptor(descriptor: int) -> str | None:
    path = os.readlink(f"/proc/self/fd/{descriptor}")
    return path if path.startswith("/") and not path.endswith(" (deleted)") else None


def _absolute(text: str) -> str:
    """Resolve the links of the folder, as a descriptor's path has them, and drop credentials."""
    if text.startswith("file://"):
        text = text[len("file://") :]
    if is_url(text):
        scheme, _, rest = text.partition("?")[0].partition("://")
        host, slash, path = rest.partition("/")
        return f"{scheme}://{host.rpartition('@')[2]}{slash}{path}".rstrip("/")
    folder, name = os.path.split(os.path.abspath(text))
    return os.path.join(os.path.realpath(folder), name)


def argument(index: int, name: str) -> Callable[[Given], str | None]:
    return lambda given: place_of(given.get(index, name))


def of_dcp(given: Given) -> str | None:
    storage = given.get(1, "storage_writer") or given.get(None, "storage_reader")
    named = given.get(None, "checkpoint_id") or getattr(storage, "checkpoint_id", None)
    return place_of(named or getattr(storage, "path", None))


def of_dcp_writer(given: Given) -> str | None:
    return place_of(given.args[0].path)


def of_deepspeed(given: Given) -> str | None:
    tag = given.get(2, "tag") or f"global_step{given.args[0].global_steps}"
    return place_of(os.path.join(given.get(1, "save_dir"), str(tag)))


def of_deepspeed_commit(given: Given) -> str | None:
    """Find the checkpoint that this rank has left to DeepSpeed's writer process, if any."""
    writer = given.args[0].checkpoint_engine
    if not (getattr(writer, "ckpt_process", None) and writer.commit_info):
        return None
    return place_of(os.path.join(writer.commit_info.save_dir, writer.commit_info.tag))


def of_written_stream(given: Given) -> str | None:
    stream = given.args[0]
    return place_of(stream) if "r" not in stream.mode and not stream.closed else None


def of_upload(given: Given) -> str | None:
    """Find the local file that `fsspec.asyn.sync` is about to put, if that is what it does."""
    if getattr(given.get(1, "func"), "__name__", "") not in ("_put", "_put_file"):
        return None
    return place_of(given.get(2, "lpath"))
