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
            "local, s3, gcs, azure or fsspec. Default: inferred from the place.",
            sweep=True,
            effect="defines",
        ),
    ] = "local"
    target: str = ""
    fsspec_cache: Annotated[
        str | None,
        _Tuning(
            choice("readahead", "none"),
            "How s3fs reads for a framework: readahead (its default) or none.",
            sweep=True,
            of_reader=True,
        ),
    ] = None
    endpoint_url: Annotated[
        str | None,
        _Storage(
            text("URL"), "An S3-compatible store, an emulator, or an Azure account.", effect="none"
        ),
    ] = None
    sandbox: bool = False
    client: Annotated[
        str | None,
        _Storage(
            choice(*CLIENT_CHOICES),
            f"An object store's library: {', '.join(CLIENT_CHOICES)}. Default: lean, and for "
            "a framework fsspec.",
            sweep=True,
            effect="defines",
            of_reader=True,
        ),
    ] = None
    direct: Annotated[
        bool,
        _Storage(
            FLAG,
            "Direct I/O on a folder. Default: on.",
            negatable=True,
            effect="defines",
            of_reader=True,
        ),
    ] = True
    fsync: Annotated[
        bool,
        _Storage(FLAG, "Sync files and folders. Default: on.", negatable=True, effect="defines"),
    ] = True
    file_order: Annotated[
        str,
        _Storage(
            choice("auto", "sequential", "parallel"),
            "Within one file of a folder: sequential or parallel I/O. Default: by the mount.",
            sweep=True,
            of_reader=True,
        ),
    ] = "auto"
    node_local: Annotated[
        bool,
        _Storage(
            FLAG,
            "On several hosts, let each write to its own folder of that name.",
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
            "Bytes in one request. Default: to suit backend and size.",
            sweep=True,
            of_reader=True,
        ),
    ] = 0
    concurrency: Annotated[
        int,
        _Tuning(
            whole(1, 1024),
            "Requests in flight a rank. Default: 16; on a bucket, what the warm-up finds.",
            sweep=True,
            of_reader=True,
        ),
    ] = 16
    hang_timeout_s: Annotated[
        float,
        _Tuning(
            positive(DURATION),
            "The longest a rank may make no progress. Default: 300s.",
            effect="none",
            of_reader=True,
        ),
    ] = 300.0
