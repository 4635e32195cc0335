"""Real servers on loopback, as targets."""

import os

from msgspec import structs

from ckptbench.planning.config import Config
from ckptbench.planning.targets import Target
from ckptbench.runner import sandbox
from ckptbench.transfer.store import open_store
from tests.support.needs import server


def s3(scratch=None):
    if os.environ.get("CI") == "true":
        server("minio")
    return sandbox.serve(Target(name="s3", backend="s3", place="s3://tests"), scratch)


def gcs():
    return sandbox.serve(Target(name="gcs", backend="gcs", place="gs://tests"))


def azure(scratch=None):
    server("azurite-blob")
    return sandbox.serve(Target(name="azure", backend="azure", place="az://tests"), scratch)


def reach(target):
    """The flags that reach a target's server."""
    flags = ["--endpoint-url", target.endpoint_url] if target.endpoint_url else []
    flags += ["--backend", "fsspec"] if target.backend == "fsspec" else []
    return flags + [f"--storage-option={key}={value}" for key, value in target.options.items()]


def flags(target):
    return ["--target", target.place, *reach(target)]


def store_at(target, **settings):
    return open_store(target, Config(**settings))


def contents(target):
    with store_at(target) as store:
        return store.backend.listing("")


def open_uploads(target):
    """Asks the server itself, past the backend's own listing."""
    with store_at(target) as store:
        uploads = store.backend.call("list_multipart_uploads").get("Uploads", [])
    return [
        each["Key"] for each in uploads if each["Key"].startswith(target.bucket_and_prefix()[1])
    ]


def with_options(target, **options):
    return structs.replace(target, options=target.options | options)


def through_fsspec(target):
    if target.backend == "local":
        return structs.replace(target, backend="fsspec", place=f"file://{target.place}")
    keys = {"key": target.options["access_key_id"], "secret": target.options["secret_access_key"]}
    return structs.replace(target, backend="fsspec", options=keys)
