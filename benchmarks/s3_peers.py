"""Other S3 clients. Each moves the same objects up from memory and down again, and is checked."""

import asyncio
import os
import resource
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import awscrt.io
import awscrt.s3
from awscrt.auth import AwsCredentialsProvider
from awscrt.http import HttpHeaders, HttpRequest
from obstore.store import AzureStore, GCSStore, S3Store

from benchmarks.harness import Figures, output_of, round_trip
from ckptbench.planning.targets import Target
from ckptbench.units import GIB, MIB
from tests.support.servers import store_at

Objects = dict[str, bytes]
FOLDER = "peer/case/step/rank"
"""MinIO keeps an object in nested folders, so the peers' keys are as deep as ours."""
_PART_BYTES = 32 * MIB


def obstore_threads(target: Target, objects: Objects, threads: int) -> Figures:
    """Its download goes into its own memory, and is copied nowhere."""
    store, parts = _obstore(target), []
    _each(lambda _: store.put(f"{FOLDER}/first", b"1"), range(threads), threads)  # Connects.
    ranges = [(key, at) for key, data in objects.items() for at in range(0, len(data), _PART_BYTES)]

    def put(key: str) -> None:
        is_large = len(objects[key]) > _PART_BYTES
        how = {"use_multipart": is_large, "chunk_size": _PART_BYTES, "max_concurrency": threads}
        store.put(f"{FOLDER}/{key}", objects[key], **how)

    def get(part: tuple[str, int]) -> Any:
        key, start = part
        end = min(start + _PART_BYTES, len(objects[key]))
        return store.get_range(f"{FOLDER}/{key}", start=start, end=end)

    figures = round_trip(
        _size_of(objects),
        lambda: _each(put, objects, threads),
        lambda: parts.extend(_each(get, ranges, threads)),
    )
    return checked(target, figures, b"".join(parts) == b"".join(objects.values()))


def obstore_defaults(target: Target, objects: Objects) -> Figures:
    store, [(key, data)], back = _obstore(target), objects.items(), []
    figures = round_trip(
        len(data),
        lambda: store.put(f"{FOLDER}/{key}", data),
        lambda: back.append(store.get(f"{FOLDER}/{key}").bytes()),
    )
    return checked(target, figures, bytes(back[0]) == data)


def obstore_tasks(target: Target, objects: Objects, tasks: int) -> Figures:
    store, back = _obstore(target), {}

    async def put(key: str) -> None:
        await store.put_async(f"{FOLDER}/{key}", objects[key], use_multipart=False)

    async def get(key: str) -> None:
        back[key] = await store.get_range_async(f"{FOLDER}/{key}", start=0, end=len(objects[key]))

    def each(call: Callable[[str], Any], keys: Iterable[str] = objects) -> None:
        async def drain() -> None:
            for key in left:
                await call(key)

        async def together() -> None:
            await asyncio.gather(*(drain() for _ in range(tasks)))

        left = iter(keys)
        asyncio.run(together())

    each(lambda key: store.list_with_delimiter_async(key), ["none"] * tasks)  # Connects.
    figures = round_trip(_size_of(objects), lambda: each(put), lambda: each(get))
    return checked(target, figures, {key: bytes(data) for key, data in back.items()} == objects)


def crt(target: Target, objects: Objects, part_mib: int) -> Figures:
    """AWS's Common Runtime. It moves files, so those lie in memory."""
    keys = (target.options[name] for name in ("access_key_id", "secret_access_key"))
    tls: dict[str, Any] = {"tls_mode": awscrt.s3.S3RequestTlsMode.DISABLED}
    if bundle := target.options.get("ca_bundle"):
        options = awscrt.io.TlsContextOptions()
        options.override_default_trust_store_from_path(None, bundle)
        tls = {
            "tls_connection_options": awscrt.io.ClientTlsContext(options).new_connection_options()
        }
    client = awscrt.s3.S3Client(
        region="us-east-1",
        signing_config=awscrt.s3.create_default_s3_signing_config(
            region="us-east-1", credential_provider=AwsCredentialsProvider.new_static(*keys)
        ),
        part_size=part_mib * MIB,
        **tls,
    )

    def begin(method: str, key: str, folder: Path) -> Any:
        headers = [("Host", urlsplit(target.endpoint_url).netloc)]
        file = {"recv_filepath": str(folder / key)}
        if method == "PUT":
            headers.append(("Content-Length", str(len(objects[key]))))
            file = {"send_filepath": str(folder / key)}
        path = f"/{target.bucket_and_prefix()[0]}/{FOLDER}/{key}"
        request = HttpRequest(method, path, HttpHeaders(headers))
        kind = awscrt.s3.S3RequestType[f"{method}_OBJECT"]
        return client.make_request(type=kind, request=request, **file)

    def move(method: str, folder: Path) -> None:
        for request in [begin(method, key, folder) for key in objects]:
            request.finished_future.result()

    with _files(objects) as (source, back):
        figures = round_trip(
            _size_of(objects), lambda: move("PUT", source), lambda: move("GET", back)
        )
        return checked(target, figures, _holds(back, objects))


def s5cmd(target: Target, objects: Objects, connections: int, part_mib: int = 32) -> Figures:
    """It moves files, so those lie in memory."""
    url = f"{target.place}/{FOLDER}/"
    env = os.environ | {f"AWS_{name.upper()}": value for name, value in target.options.items()}
    program = ("s5cmd", "--log=error", "--endpoint-url", target.endpoint_url)
    copy = (*program, "--numworkers", connections, "cp", "-c", connections, "-p", part_mib)
    with _files(objects) as (source, back):
        figures = round_trip(
            _size_of(objects),
            lambda: output_of(*copy, f"{source}/", url, env=env),
            lambda: output_of(*copy, f"{url}*", f"{back}/", env=env),
        )
        del figures["CPU s/GiB"]
        return checked(target, figures, _holds(back, objects))


def curl(target: Target, objects: Objects) -> Figures:
    """The CPU time of one connection, which keeps nothing of its download."""
    [(key, data)] = objects.items()
    url = f"{target.endpoint_url}/{target.bucket_and_prefix()[0]}/{FOLDER}/{key}"
    keys = f"{target.options['access_key_id']}:{target.options['secret_access_key']}"
    words = ("curl", "-fsS", "--http1.1", "--cacert", target.options["ca_bundle"], "--user", keys)
    words += ("--aws-sigv4", "aws:amz:us-east-1:s3", "-H", "x-amz-content-sha256: UNSIGNED-PAYLOAD")

    def cpu_s(*more: object) -> float:
        before = resource.getrusage(resource.RUSAGE_CHILDREN)
        moved_bytes = output_of(*words, *more, "-o", os.devnull, url)
        after = resource.getrusage(resource.RUSAGE_CHILDREN)
        assert int(moved_bytes) == len(data)
        return (sum(after[:2]) - sum(before[:2])) * GIB / len(data)

    with _files(objects) as (source, _):
        up_s = cpu_s("-T", source / key, "-w", "%{size_upload}")
    return {"save CPU s/GiB": up_s, "load CPU s/GiB": cpu_s("-w", "%{size_download}")}


def _obstore(target: Target) -> S3Store | GCSStore | AzureStore:
    bucket, _ = target.bucket_and_prefix()
    options: Any = {"allow_http": True, "timeout": "600s"}
    if target.backend == "azure":  # With a key, it asks no metadata address.
        keys: Any = {name: target.options[name] for name in ("account_name", "account_key")}
        return AzureStore(bucket, endpoint=target.endpoint_url, client_options=options, **keys)
    if target.backend == "gcs":
        # With no provider, an upload asks the metadata address for a token, signed or not.
        return GCSStore(
            bucket,
            base_url=target.endpoint_url,
            skip_signature=True,
            credential_provider=lambda: {"token": "", "expires_at": None},
            client_options=options,
        )
    if bundle := target.options.get("ca_bundle"):
        options["root_certificate"] = Path(bundle).read_bytes()
    keys = {name: target.options[name] for name in ("access_key_id", "secret_access_key", "region")}
    return S3Store(
        bucket, endpoint=target.endpoint_url, unsigned_payload=True, client_options=options, **keys
    )


@contextmanager
def _files(objects: Objects) -> Iterator[tuple[Path, Path]]:
    """Yield a folder in memory that holds the objects, and an empty one."""
    source, back = (Path(tempfile.mkdtemp(dir="/dev/shm")) for _ in range(2))
    try:
        for key, data in objects.items():
            (source / key).write_bytes(data)
        yield source, back
    finally:
        shutil.rmtree(source)
        shutil.rmtree(back)


def _holds(folder: Path, objects: Objects) -> bool:
    return all((folder / key).read_bytes() == data for key, data in objects.items())


def _size_of(objects: Objects) -> int:
    return sum(map(len, objects.values()))


def _each(call: Callable[[Any], Any], items: Iterable[Any], threads: int) -> list[Any]:
    with ThreadPoolExecutor(threads) as pool:
        return list(pool.map(call, items))


def checked(target: Target, figures: Figures, right: bool) -> Figures:
    assert right, "the peer's bytes came back wrong"
    with store_at(target) as store:
        store.delete(list(store.backend.listing("peer")))
    return figures
