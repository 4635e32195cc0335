"""The settings of a store, which are all that a backend and a transfer get to see."""

from dataclasses import dataclass
from functools import partial
from typing import Annotated

from ckptbench.options.option import Option
from ckptbench.options.values import (
    DURATION,
    FLAG,
    SIZE,
    choice,
    positive,
    text,
    whole,
)
from ckptbench.specs.stores import CLIENT_CHOICES, Client, StoreKind, client_for, store_kind

_Storage = partial(Option, group="Storage")
_Tuning = partial(Option, group="Tuning")


@dataclass(frozen=True, kw_only=True)
class StoreSettings:
    """Which store is meant, and how its files are written."""

    backend: Annotated[
        str,
        _Storage(
            text("NAME"),
            "local, s3, gcs, azure or fsspec. Default: inferred from the target. With no "
            "target, a cloud backend starts a temporary local server.",
            sweep=True,
            effect="defines",
        ),
    ] = "local"
    target: str = ""
    fsspec_cache: Annotated[
        str | None,
        _Tuning(
            choice("readahead", "none"),
            "The read cache that s3fs uses for a framework: readahead (default) or none.",
            sweep=True,
            of_reader=True,
        ),
    ] = None
    endpoint_url: Annotated[
        str | None,
        _Storage(
            text("URL"),
            "The URL of an S3-compatible server, an emulator or an Azure account.",
            effect="none",
        ),
    ] = None
    sandbox: bool = False
    client: Annotated[
        str | None,
        _Storage(
            choice(*CLIENT_CHOICES),
            f"The client library for a bucket: {', '.join(CLIENT_CHOICES)}. Default: lean, or "
            "fsspec for a framework.",
            sweep=True,
            effect="defines",
            of_reader=True,
        ),
    ] = None
    direct: Annotated[
        bool,
        _Storage(
            FLAG,
            "Use O_DIRECT on a folder. Default: on.",
            negatable=True,
            effect="defines",
            of_reader=True,
        ),
    ] = True
    fsync: Annotated[
        bool,
        _Storage(
            FLAG,
            "Call fsync on each file and folder. Default: on.",
            negatable=True,
            effect="defines",
        ),
    ] = True
    file_order: Annotated[
        str,
        _Storage(
            choice("auto", "sequential", "parallel"),
            "Whether the parts of one file are read and written in sequential or parallel "
            "order. Default: what the mount supports.",
            sweep=True,
            of_reader=True,
        ),
    ] = "auto"
    node_local: Annotated[
        bool,
        _Storage(
            FLAG,
            "Let each host write to its own local folder at the target's path.",
            effect="defines",
        ),
    ] = False

    @property
    def store_kind(self) -> StoreKind:
        return store_kind(self.backend)

    @property
    def client_spec(self) -> Client:
        return client_for(self.store_kind, self.client)


@dataclass(frozen=True, kw_only=True)
class TransferSettings(StoreSettings):
    """A store, with the size and number of the requests that move data to and from it."""

    part_size_bytes: Annotated[
        int,
        _Tuning(
            SIZE,
            "The bytes in one request. Default: chosen for the backend and the workload.",
            sweep=True,
            of_reader=True,
        ),
    ] = 0
    concurrency: Annotated[
        int,
        _Tuning(
            whole(1, 1024),
            "The requests that each rank keeps in flight. Default: 16 on a folder. On a bucket, "
            "the warm-up finds the best number.",
            sweep=True,
            of_reader=True,
        ),
    ] = 16
    hang_timeout_s: Annotated[
        float,
        _Tuning(
            positive(DURATION),
            "Fail if a rank makes no progress for this long. Default: 300s.",
            effect="none",
            of_reader=True,
        ),
    ] = 300.0
