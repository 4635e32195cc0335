"""Other S3 clients. Each moves the same bytes up from memory and down again, and is checked."""

import asyncio
import io
import os
import tempfile
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import awscrt.s3
import boto3
import botocore.config
from awscrt.auth import AwsCredentialsProvider
from awscrt.http import HttpHeaders, HttpRequest
from boto3.s3.transfer import TransferConfig
from obstore.store import S3Store

from benchmarks.harness import Figures, output_of, round_trip
from ckptbench.planning.targets import Target
from ckptbench.units import MIB
from tests.support.servers import store_at

_THREADS, _PART_BYTES = 16, 32 * MIB


def boto3_defaults(target: Target, data: bytes) -> Figures:
    client, bucket = _boto3(target)
    into = io.BytesIO(bytearray(len(data)))  # Touched memory, as ours is.
    classic = TransferConfig(preferred_transfer_client="classic")  # Its CRT path goes to AWS.
    figures = round_trip(
        len(data),
        lambda: client.upload_fileobj(io.BytesIO(data), bucket, "peer/large", Config=classic),
        lambda: client.download_fileobj(bucket, "peer/large", into, Config=classic),
    )
    return _checked(target, figures, into.getvalue() == data)


def boto3_pool(target: Target, objects: dict[str, bytes]) -> Figures:
    client, bucket = _boto3(
        target,
        max_pool_connections=_THREADS,
        request_checksum_calculation="when_required",
        response_checksum_validation="when_required",
        s3={"payload_signing_enabled": False},
    )
    return _pooled(
        target,
        objects,
        lambda key: client.put_object(Bucket=bucket, Key=key, Body=objects[key]),
        lambda key: client.get_object(Bucket=bucket, Key=key)["Body"].read(),
    )


def obstore_tasks(target: Target, objects: dict[str, bytes], tasks: int) -> Figures:
    store, back = _obstore(target), {}

    async def put(key: str) -> None:
        await store.put_async(key, objects[key], use_multipart=False)

    async def get(key: str) -> None:
        back[key] = await store.get_range_async(key, start=0, length=len(objects[key]))

    def each(call: Callable[[str], Any], keys: Iterable[str] = objects) -> None:
        async def drain() -> None:
            for key in left:
                await call(key)

        async def together() -> None:
            await asyncio.gather(*(drain() for _ in range(tasks)))

        left = iter(keys)
        asyncio.run(together())

    each(lambda key: store.list_with_delimiter_async(key), ["none"] * tasks)  # Connects.
    figures = round_trip(sum(map(len, objects.values())), lambda: each(put), lambda: each(get))
    return _checked(target, figures, {key: bytes(data) for key, data in back.items()} == objects)


def obstore_pool(target: Target, objects: dict[str, bytes], threads: int) -> Figures:
    store = _obstore(target)
    _each(store.list_with_delimiter, ["none"] * threads, threads)  # Connects.
    return _pooled(
        target,
        objects,
        lambda key: store.put(key, objects[key], use_multipart=False),
        lambda key: bytes(store.get_range(key, start=0, length=len(objects[key]))),
        threads,
    )


def obstore_parts(target: Target, data: bytes) -> Figures:
    """Its download goes into its own memory, and is copied nowhere."""
    store, starts = _obstore(target), range(0, len(data), _PART_BYTES)
    parts: list[Any] = []
    figures = round_trip(
        len(data),
        lambda: store.put("peer/large", data, chunk_size=_PART_BYTES, max_concurrency=_THREADS),
        lambda: parts.extend(
            _each(lambda n: store.get_range("peer/large", start=n, length=_PART_BYTES), starts)
        ),
    )
    return _checked(target, figures, b"".join(parts) == data)


def crt(target: Target, data: bytes) -> Figures:
    """AWS's Common Runtime. It moves files, so those lie in memory."""
    keys = (target.options[name] for name in ("access_key_id", "secret_access_key"))
    client = awscrt.s3.S3Client(
        region="us-east-1",
        tls_mode=awscrt.s3.S3RequestTlsMode.DISABLED,
        signing_config=awscrt.s3.create_default_s3_signing_config(
            region="us-east-1", credential_provider=AwsCredentialsProvider.new_static(*keys)
        ),
        part_size=_PART_BYTES,
    )

    def move(method: str, headers: dict[str, str], **file: str) -> None:
        headers = headers | {"Host": urlsplit(target.endpoint_url).netloc}
        path = f"/{target.bucket_and_prefix()[0]}/peer/large"
        client.make_request(
            type=awscrt.s3.S3RequestType[f"{method}_OBJECT"],
            request=HttpRequest(method, path, HttpHeaders(list(headers.items()))),
            **file,
        ).finished_future.result()

    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        source, back = Path(folder, "source"), Path(folder, "back")
        source.write_bytes(data)
        figures = round_trip(
            len(data),
            lambda: move("PUT", {"Content-Length": str(len(data))}, send_filepath=str(source)),
            lambda: move("GET", {}, recv_filepath=str(back)),
        )
        return _checked(target, figures, back.read_bytes() == data)


def s5cmd(target: Target, data: bytes, connections: int, part_mib: int) -> Figures:
    """It moves files, so those lie in memory."""
    url = f"{target.place}/peer/large"
    env = os.environ | {f"AWS_{name.upper()}": value for name, value in target.options.items()}
    copy = ("s5cmd", "--endpoint-url", target.endpoint_url, "cp", "-c", connections, "-p", part_mib)
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        source, back = Path(folder, "source"), Path(folder, "back")
        source.write_bytes(data)
        figures = round_trip(
            len(data),
            lambda: output_of(*copy, source, url, env=env),
            lambda: output_of(*copy, url, back, env=env),
        )
        del figures["CPU s/GiB"]
        return _checked(target, figures, back.read_bytes() == data)


def _boto3(target: Target, **settings: object) -> tuple[Any, str]:
    client = boto3.client(
        "s3",
        endpoint_url=target.endpoint_url,
        aws_access_key_id=target.options["access_key_id"],
        aws_secret_access_key=target.options["secret_access_key"],
        region_name="us-east-1",
        config=botocore.config.Config(**settings),
    )
    bucket, _ = target.bucket_and_prefix()
    _each(lambda _: client.head_bucket(Bucket=bucket), range(2 * _THREADS if settings else 1))
    return client, bucket


def _obstore(target: Target) -> S3Store:
    keys = {name: target.options[name] for name in ("access_key_id", "secret_access_key", "region")}
    return S3Store(
        target.bucket_and_prefix()[0],
        endpoint=target.endpoint_url,
        unsigned_payload=True,
        client_options={"allow_http": True, "timeout": "600s"},
        **keys,
    )


def _each(call: Callable[[Any], Any], items: Iterable[Any], threads: int = _THREADS) -> list[Any]:
    with ThreadPoolExecutor(threads) as pool:
        return list(pool.map(call, items))


def _pooled(
    target: Target,
    objects: dict[str, bytes],
    put: Callable[[str], object],
    get: Callable[[str], bytes],
    threads: int = _THREADS,
) -> Figures:
    back: list[bytes] = []
    size_bytes = sum(map(len, objects.values()))
    figures = round_trip(
        size_bytes,
        lambda: _each(put, objects, threads),
        lambda: back.extend(_each(get, objects, threads)),
    )
    return _checked(target, figures, back == list(objects.values()))


def _checked(target: Target, figures: Figures, right: bool) -> Figures:
    assert right, "the peer's bytes came back wrong"
    with store_at(target) as store:
        store.delete(list(store.backend.listing("peer")))
    return figures
