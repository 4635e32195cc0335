"""What holds for any stack that reaches a bucket through s3fs."""

from __future__ import annotations

from typing import Callable

from ..traits import OWN_WRITER, S3FS_BLOCKS, S3FS_CACHE
from .advice import (
    HUGE,
    Code,
    Needs,
    Offer,
    Settings,
    Setup,
)

SMALL_BLOCK_BYTES, _LARGE_BLOCK_BYTES = 8 * 2**20, 200 * 2**20


def uses_s3fs(config: Settings) -> bool:
    return bool(config.store_kind.name == "s3" and config.client_spec.is_for_frameworks)


def _setting(option: str) -> Callable[[Settings, Setup], Code]:
    line = f'fsspec.config.conf.setdefault("s3", {{}}).update({option})'
    return lambda *_: (f"import fsspec\n{line}",)


def _blocks(name: str, size_bytes: int, *lacks: str) -> Offer:
    return Offer(
        f"{name} blocks",
        {"part_size_bytes": size_bytes},
        _setting(f"default_block_size={size_bytes // 2**20} * 2**20"),
        lambda config: uses_s3fs(config) and config.part_size_bytes != size_bytes,
        needs=Needs(lacks=(S3FS_BLOCKS, OWN_WRITER, *lacks)),
        improves=("stall_s", "load_s"),
    )


OFFERS = (
    Offer(
        "no read-ahead",
        {"fsspec_cache": "none"},
        _setting('default_cache_type="none"'),
        lambda config: uses_s3fs(config) and config.fsspec_cache != "none",
        needs=Needs(lacks=(S3FS_CACHE, OWN_WRITER)),
        improves=("load_s",),
    ),
    _blocks("smaller", SMALL_BLOCK_BYTES, HUGE),
    _blocks("larger", _LARGE_BLOCK_BYTES),
)
