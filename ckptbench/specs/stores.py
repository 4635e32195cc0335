"""The kinds of store, which `--backend` names, and the clients that reach them."""

from dataclasses import dataclass
from importlib.metadata import entry_points
from importlib.util import find_spec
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
    hides: str = ""
    """The requests that it makes out of our sight, in words."""
    extra: tuple[str, str] | None = None
    """The module that it needs, and the extra of ours that installs that module."""
    refuses: tuple[str, ...] = ()
    """The storage options of its kind that it cannot honour."""
    refuses_buckets: tuple[tuple[str, str], ...] = ()
    """The buckets that it cannot reach: the end of their names, and what they are called."""
    descriptors_per_request: int = 1
    batches_small_files: bool = False
    """Small files may go past its `put` and `get`, many at a time."""
    dcp_storage: str | None = None
    """The module with its own writer and reader for DCP."""
    default_concurrency: int | None = None
    default_part_bytes: int | None = None
    """Its own defaults, where a training job would run with those."""
    is_for_frameworks: bool = False
    """It is how a framework reaches a URL by itself, and has only file objects."""
    is_for_the_ceiling: bool = False
    """It is the fastest, so `native` takes it by default."""
    decrypts_in_python: bool = False
    """Each TLS record takes the GIL."""
    is_light: bool = False
    """A request costs it little CPU, so it is the one to try when another is the limit."""
    spelling: str = ""
    """How its own API takes a `{concurrency}`, or `{gbps}`, and a part size of `{part}` bytes."""

    @property
    def is_installed(self) -> bool:
        return not self.extra or bool(find_spec(self.extra[0]))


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
AZURE = StoreKind(
    "azure",
    ("az", "abfs", "abfss"),
    has_buckets=True,
    part_limits=PartLimits(MIB, 4000 * MIB),
    default_parts_mib=(8, 16, 32),
)
FSSPEC = StoreKind("fsspec")
NOWHERE = StoreKind("no storage")
"""Only `--calibrate` uses it."""

STORE_KINDS = {kind.name: kind for kind in (LOCAL, S3, GCS, AZURE, FSSPEC)}

GBPS_PER_CONNECTION = 0.4
"""AWS's connector takes a rate in place of connections, and opens one for each such step."""

_PACKAGE = "ckptbench.backends"
_BOTO3_SPELLING = (
    "boto3: TransferConfig(max_concurrency={concurrency}, multipart_chunksize={part}), "
    "Config(max_pool_connections={concurrency})"
)
_GOOGLES_SPELLING = "Google's transfer_manager: max_workers={concurrency}, chunk_size={part}"
_AZURES_SPELLING = (
    "Azure's SDK: BlobClient(..., max_block_size={part}, max_chunk_get_size={part}), and "
    "max_concurrency={concurrency} in upload_blob and download_blob"
)
_OBSTORE_SPELLING = "obstore: put(..., chunk_size={part}, max_concurrency={concurrency})"
# Each has a host and a way of signing of its own, which boto3 works out for each request.
_OF_LIBCURL = 6
"""Its socket, two event descriptors for each of its interfaces, and the SDK's socket."""
_SIGNED_OTHERWISE = (
    ("--x-s3", "an S3 Express bucket"),
    ("--xa-s3", "an S3 Express access point"),
    ("--op-s3", "an Outposts access point"),
)
CLIENTS = (
    Client("posix", f"{_PACKAGE}.local:LocalBackend", (LOCAL,), batches_small_files=True),
    Client(
        "boto3",
        f"{_PACKAGE}.s3.backend:S3Backend",
        (S3,),
        decrypts_in_python=True,
        spelling=_BOTO3_SPELLING,
    ),
    Client(
        "google",
        f"{_PACKAGE}.gcs.backend:GcsBackend",
        (GCS,),
        decrypts_in_python=True,
        spelling=_GOOGLES_SPELLING,
    ),
    Client(
        "azure",
        f"{_PACKAGE}.azure.backend:AzureBackend",
        (AZURE,),
        decrypts_in_python=True,
        spelling=_AZURES_SPELLING,
    ),
    Client(
        "lean",
        f"{_PACKAGE}.lean.s3:LeanS3Backend",
        (S3,),
        refuses_buckets=_SIGNED_OTHERWISE,
        descriptors_per_request=_OF_LIBCURL,
        is_for_the_ceiling=True,
        is_light=True,
        spelling=_BOTO3_SPELLING,
    ),
    Client(
        "lean",
        f"{_PACKAGE}.lean.gcs:LeanGcsBackend",
        (GCS,),
        descriptors_per_request=_OF_LIBCURL,
        is_for_the_ceiling=True,
        is_light=True,
        spelling=_GOOGLES_SPELLING,
    ),
    Client(
        "lean",
        f"{_PACKAGE}.lean.azure:LeanAzureBackend",
        (AZURE,),
        descriptors_per_request=_OF_LIBCURL,
        is_for_the_ceiling=True,
        is_light=True,
        spelling=_AZURES_SPELLING,
    ),
    Client(
        "obstore",
        f"{_PACKAGE}.obstore.s3:ObstoreS3Backend",
        (S3,),
        refuses_buckets=_SIGNED_OTHERWISE,
        retries_itself=True,
        hides="the parts of a multipart upload",
        extra=("obstore", "obstore"),
        is_light=True,
        spelling=_OBSTORE_SPELLING,
    ),
    Client(
        "obstore",
        f"{_PACKAGE}.obstore.gcs:ObstoreGcsBackend",
        (GCS,),
        extra=("obstore", "obstore"),
        refuses=("kms_key_name", "user_project"),
        is_light=True,
        spelling=_OBSTORE_SPELLING,
    ),
    Client(
        "s3torchconnector",
        f"{_PACKAGE}.s3.connector:ConnectorBackend",
        (S3,),
        retries_itself=True,
        hides="the parts of each upload and download",
        extra=("s3torchconnector", "s3torchconnector"),
        refuses=("endpoint_urls", "requester_pays", "sse", "sse_kms_key_id"),
        dcp_storage="ckptbench.rank.engines.dcp.connector",
        default_concurrency=25,
        default_part_bytes=8 * MIB,
        spelling="s3torchconnector: S3ClientConfig(part_size={part}, "
        "throughput_target_gbps={gbps:g})",
    ),
    Client(
        "fsspec",
        f"{_PACKAGE}.frameworks.s3:S3fsBackend",
        (S3,),
        retries_itself=True,
        extra=("s3fs", "s3fs"),
        refuses=("endpoint_urls",),
        is_for_frameworks=True,
        default_concurrency=10,
        default_part_bytes=50 * MIB,
    ),
    Client(
        "fsspec",
        f"{_PACKAGE}.frameworks.gcs:GcsfsBackend",
        (GCS,),
        retries_itself=True,
        extra=("gcsfs", "gcsfs"),
        refuses=("ca_bundle", "kms_key_name"),
        is_for_frameworks=True,
        default_part_bytes=5 * MIB,
    ),
    Client(
        "fsspec",
        f"{_PACKAGE}.frameworks.azure:AdlfsBackend",
        (AZURE,),
        retries_itself=True,
        extra=("adlfs", "adlfs"),
        refuses=("ca_bundle",),
        is_for_frameworks=True,
        default_part_bytes=50 * MIB,
    ),
    Client("fsspec", f"{_PACKAGE}.fsspec:FsspecBackend", (FSSPEC,), retries_itself=True),
    Client("none", f"{_PACKAGE}.null:NullBackend", (NOWHERE,)),
)
"""The first that serves a kind is its SDK, which the coordinator uses."""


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


def clients_of(kind: StoreKind) -> list[Client]:
    return [client for client in CLIENTS if kind in client.kinds]


def has_choice_of_client(kind: StoreKind) -> bool:
    return len(clients_of(kind)) > 1


CLIENT_CHOICES = tuple(dict.fromkeys(c.name for c in CLIENTS if has_choice_of_client(c.kinds[0])))


def client_for(kind: StoreKind, name: str | None = None) -> Client:
    """Pick the client of that name, or the kind's default. A plug-in's has no entry here."""
    clients = clients_of(kind) or [Client(kind.name, "", (kind,))]
    return next((client for client in clients if client.name == name), clients[0])


def entry_of(client: Client) -> str:
    """Find a client's class. That of a plug-in which is not installed here is empty."""
    if client.entry:
        return client.entry
    return next((p.value for p in entry_points(group=ENTRY_POINT_GROUP, name=client.name)), "")
