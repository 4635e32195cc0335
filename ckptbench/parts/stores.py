"""The kinds of store, which `--backend` names, and the clients that reach them."""

from dataclasses import dataclass
from importlib.metadata import entry_points
from typing import NamedTuple

from ckptbench.errors import unknown_name
from ckptbench.units import GIB, KIB, MIB

ENTRY_POINT_GROUP = "ckptbench.backends"


class PartLimits(NamedTuple):
    least_bytes: int
    most_bytes: int
    multiple_bytes: int = 1


@dataclass(frozen=True)
class StoreKind:
    """The defaults describe a plug-in's store."""

    name: str
    schemes: tuple[str, ...] = ()
    """The URL schemes that mean it, the usual one first. With none, it may take any URL."""
    is_file_system: bool = False
    has_buckets: bool = False
    part_limits: PartLimits = PartLimits(4 * KIB, 5 * GIB)  # noqa: RUF009
    default_parts_mib: tuple[int, ...] = (8, 16)
    """The default is the largest of these that leaves a part for each connection."""
    most_parts_in_a_save: int | None = None
    """Where a bucket limits its writes each second, parts grow until a job has only so many."""
    default_concurrency: int = 32
    """A cloud store caps each connection, so it needs more of them than a disk needs threads."""


@dataclass(frozen=True)
class Client:
    """A library that talks to some kinds of store."""

    name: str
    entry: str
    """Its `Backend` class, as `module:name`."""
    kinds: tuple[StoreKind, ...]
    retries_itself: bool = False
    """It repeats failed requests out of our sight."""


LOCAL = StoreKind(
    "local",
    ("file", "nfs"),
    is_file_system=True,
    part_limits=PartLimits(4 * KIB, GIB, 4 * KIB),
    default_parts_mib=(16,),
    default_concurrency=16,
)
S3 = StoreKind(
    "s3",
    ("s3", "s3a"),
    has_buckets=True,
    part_limits=PartLimits(5 * MIB, 5 * GIB),
    default_parts_mib=(8, 16, 32),
)
GCS = StoreKind(
    "gcs",
    ("gs", "gcs"),
    has_buckets=True,
    part_limits=PartLimits(256 * KIB, 5 * GIB, 256 * KIB),
    most_parts_in_a_save=8192,
)
FSSPEC = StoreKind("fsspec")
NOWHERE = StoreKind("no storage")
"""Only `--calibrate` uses it."""

STORE_KINDS = {kind.name: kind for kind in (LOCAL, S3, GCS, FSSPEC)}

_PACKAGE = "ckptbench.backends"
CLIENTS = (
    Client("posix", f"{_PACKAGE}.local:LocalBackend", (LOCAL,)),
    Client("boto3", f"{_PACKAGE}.s3:S3Backend", (S3,)),
    Client("google", f"{_PACKAGE}.gcs:GcsBackend", (GCS,)),
    Client("fsspec", f"{_PACKAGE}.fsspec:FsspecBackend", (FSSPEC,), retries_itself=True),
    Client("none", f"{_PACKAGE}.null:NullBackend", (NOWHERE,)),
)
"""A kind's default client is the first that serves it."""


def store_kind(name: str) -> StoreKind:
    """Look a kind up by its exact name. Any other name is a plug-in's."""
    return STORE_KINDS.get(name) or StoreKind(name)


def find_store_kind(typed: str) -> StoreKind | None:
    """Find the kind that has this name or URL scheme, among the installed plug-ins too."""
    name = typed.lower()
    for kind in STORE_KINDS.values():
        if name in (kind.name, *kind.schemes):
            return kind
    return StoreKind(name) if name in entry_points(group=ENTRY_POINT_GROUP).names else None


def parse_store_kind(typed: str) -> StoreKind:
    if not (kind := find_store_kind(typed)):
        plugins = sorted(entry_points(group=ENTRY_POINT_GROUP).names)
        raise unknown_name("backend", typed, [*STORE_KINDS, *plugins])
    return kind


def client_for(kind: StoreKind) -> Client:
    """Pick the client of a kind. A plug-in that is not installed here has an empty entry."""
    for client in CLIENTS:
        if kind in client.kinds:
            return client
    plugins = entry_points(group=ENTRY_POINT_GROUP, name=kind.name)
    return Client(kind.name, next((plugin.value for plugin in plugins), ""), (kind,))
