"""S3, on MinIO over loopback: ckptbench beside other clients."""

import io
import os
import shutil
import time
from collections.abc import Iterator
from functools import partial
from typing import Any

import boto3

from benchmarks.harness import ONE_SAVE, OURS, Figures, Medians, Row, Setup, rates, run_case
from ckptbench.planning.targets import Target
from ckptbench.units import GIB, MB
from tests.support import servers


def large_object(setup: Setup) -> Iterator[Row]:
    """One 1 GiB object, up from memory and down into it, beside boto3's default transfers."""
    if not shutil.which("minio"):
        raise FileNotFoundError(2, "", "minio")
    with servers.s3() as target:
        contenders = {
            OURS: lambda: rates(run_case(*servers.flags(target), "--workload", "gb", *ONE_SAVE)),
            "boto3 defaults": partial(_boto3_defaults, target, os.urandom(GIB)),
        }
        medians = Medians(contenders, setup.rounds)
    for figure in ("save MB/s", "load MB/s"):
        yield medians.row("1 GiB, S3", figure, ["boto3 defaults"], least=1.5)


def _client(target: Target) -> Any:
    return boto3.client(
        "s3",
        endpoint_url=target.endpoint_url,
        aws_access_key_id=target.options["access_key_id"],
        aws_secret_access_key=target.options["secret_access_key"],
        region_name="us-east-1",
    )


def _boto3_defaults(target: Target, data: bytes) -> Figures:
    client, (bucket, _) = _client(target), target.bucket_and_prefix()
    client.head_bucket(Bucket=bucket)
    into = io.BytesIO(bytearray(len(data)))  # Touched memory, as ours is.
    start_s = time.monotonic()
    client.upload_fileobj(io.BytesIO(data), bucket, "peer")
    middle_s = time.monotonic()
    client.download_fileobj(bucket, "peer", into)
    end_s = time.monotonic()
    assert into.getvalue() == data
    client.delete_object(Bucket=bucket, Key="peer")
    size_mb = len(data) / MB
    return {"save MB/s": size_mb / (middle_s - start_s), "load MB/s": size_mb / (end_s - middle_s)}
