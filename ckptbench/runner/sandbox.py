"""Throw-away S3, GCS and Azure servers on loopback, for a first try with no account."""

import base64
import importlib.util
import os
import secrets
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from msgspec import structs

from ckptbench import host
from ckptbench.backends.meter import Meter
from ckptbench.errors import StorageError, UsageError
from ckptbench.planning.targets import Target
from ckptbench.specs.filesystems import IN_MEMORY
from ckptbench.specs.stores import AZURE, GCS, S3, StoreKind
from ckptbench.specs.storesettings import TransferSettings

LOOPBACK = "127.0.0.1"
_START_TIMEOUT_S = 60
_ACCOUNT = "sandbox"
# Runs the server until its own input closes, as it does however its parent ends; then tidies up.
_KEEPER = """
folder=$1; shift; exec 3<&0
"$@" </dev/null >"$folder/log" 2>&1 & server=$!
(read -r _ <&3; kill -9 $server) & watcher=$!
wait $server; kill $watcher; tail -n 3 "$folder/log"; rm -rf "$folder"
"""
# Its queue holds five connections, and each one past that would wait a second to try again.
# Its XML API sends no ETag and no date, which GCS always does and obstore needs.
_GCS_EMULATOR = """
import runpy, socketserver
from gcp_storage_emulator.server import Response
socketserver.TCPServer.request_queue_size = 1024
close = Response.close
def close_with_tag(response):
    response._headers.setdefault("ETag", '"sandbox"')
    response._headers.setdefault("Last-Modified", "Thu, 01 Jan 2026 00:00:00 GMT")
    close(response)
Response.close = close_with_tag
runpy.run_module("gcp_storage_emulator", run_name="__main__")
"""


class _Server(NamedTuple):
    name: str
    kind: StoreKind
    command: Callable[[int, str, str], list[str]]
    """Takes the port, a folder for the data, and the bucket's name."""
    modules: tuple[str, ...] = ()
    """What it needs installed. With none, it is a program on the PATH."""

    @property
    def is_installed(self) -> bool:
        if self.modules:
            return all(map(importlib.util.find_spec, self.modules))
        return bool(shutil.which(self.name))


def _minio(port: int, folder: str, _: str) -> list[str]:
    minio = os.path.abspath(str(shutil.which("minio")))
    places = [f"--address={LOOPBACK}:{port}", f"--certs-dir={folder}/certs", f"{folder}/data"]
    return [minio, "--no-compat", "server", "--quiet", *places]


def _moto(port: int, *_: str) -> list[str]:
    return [sys.executable, "-m", "moto.server", "-H", LOOPBACK, "-p", str(port)]


def _gcs_emulator(port: int, _: str, bucket: str) -> list[str]:
    start = [sys.executable, "-c", _GCS_EMULATOR, "start", "--quiet", "--in-memory"]
    return [*start, f"--host={LOOPBACK}", f"--port={port}", f"--default-bucket={bucket}"]


def _azurite(port: int, folder: str, _: str) -> list[str]:
    azurite = os.path.abspath(str(shutil.which("azurite-blob")))
    places = ["--blobHost", LOOPBACK, "--blobPort", str(port), "--location", folder]
    return [azurite, *places, "--silent", "--disableTelemetry", "--skipApiVersionCheck"]


_SERVERS = (
    _Server("minio", S3, _minio),
    _Server("moto", S3, _moto, ("moto", "flask", "flask_cors")),
    _Server("gcp-storage-emulator", GCS, _gcs_emulator, ("gcp_storage_emulator",)),
    _Server("azurite-blob", AZURE, _azurite),
)


def server_for(kind: StoreKind) -> _Server:
    """Pick the first installed server for a kind of store."""
    servers = [server for server in _SERVERS if server.kind is kind]
    for server in servers:
        if server.is_installed:
            return server
    ways = "".join(
        "install ckptbench's sandbox extra (pip install '.[sandbox]'), "
        if each.modules
        else f"put {each.name} on the PATH, "
        for each in servers
    )
    hint = " (npm install --global azurite)" * (kind is AZURE)
    raise UsageError(
        f"--backend {kind.name} with no --target needs a temporary server{hint}: {ways}or give "
        "--target"
    )


def scratch_folder() -> str:
    """Pick a temporary folder on a disk, because MinIO keeps deleted objects for a while."""
    usual = tempfile.gettempdir()
    in_memory = host.mount_of(Path(usual)).filesystem in IN_MEMORY
    return "/var/tmp" if in_memory and os.access("/var/tmp", os.W_OK) else usual


@contextmanager
def serve(target: Target, scratch: str | None = None) -> Iterator[Target]:
    """Start a server with the target's bucket, and yield the target that reaches it."""
    server, port = server_for(target.kind), free_port()
    options, url = {}, f"http://{LOOPBACK}:{port}"
    if server.kind is S3:
        keys = {"access_key_id": secrets.token_hex(8), "secret_access_key": secrets.token_hex(16)}
        options = keys | {"region": "us-east-1", "addressing_style": "path"}
    elif server.kind is AZURE:
        key = base64.b64encode(secrets.token_bytes(32)).decode()
        options, url = {"account_name": _ACCOUNT, "account_key": key}, f"{url}/{_ACCOUNT}"
    reachable = structs.replace(target, endpoint_url=url, options=options)
    # A proxy from the environment could not reach our loopback.
    bypass = os.environ.get("no_proxy") or os.environ.get("NO_PROXY")
    os.environ["no_proxy"] = f"{bypass},{LOOPBACK}" if bypass else LOOPBACK
    folder = tempfile.mkdtemp(prefix="ckptbench-sandbox-", dir=scratch or scratch_folder())
    bucket, _ = target.bucket_and_prefix()
    keeper = subprocess.Popen(
        ["sh", "-c", _KEEPER, "sh", folder, *server.command(port, folder, bucket)],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        cwd=folder,
        env=_environment(options),
        start_new_session=True,
    )
    try:
        _wait_for_port(keeper, server.name, port)
        if server.kind is S3:
            _create_bucket(reachable)
        elif server.kind is AZURE:
            _create_container(reachable)
        yield reachable
    finally:
        keeper.communicate()


def free_port() -> int:
    with socket.create_server((LOOPBACK, 0)) as probe:
        return int(probe.getsockname()[1])


def _environment(options: dict[str, str]) -> dict[str, str]:
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("MINIO_")}
    return inherited | {
        "MINIO_ROOT_USER": options.get("access_key_id", ""),
        "MINIO_ROOT_PASSWORD": options.get("secret_access_key", ""),
        "AZURITE_ACCOUNTS": f"{_ACCOUNT}:{options.get('account_key', '')}",
        "MINIO_UPDATE": "off",
        "MINIO_CALLHOME_ENABLE": "off",
        "MINIO_BROWSER": "off",
    }


def _wait_for_port(keeper: subprocess.Popen[bytes], name: str, port: int) -> None:
    deadline = time.monotonic() + _START_TIMEOUT_S
    while time.monotonic() < deadline:
        if keeper.poll() is not None:
            assert keeper.stdout is not None
            log = keeper.stdout.read().decode(errors="replace").strip()
            raise StorageError(f"the temporary {name} server did not start: {log}")
        with socket.socket() as probe:
            if probe.connect_ex((LOOPBACK, port)) == 0:
                return
        time.sleep(0.05)
    raise StorageError(f"the temporary {name} server did not start in {_START_TIMEOUT_S} s")


def _create_bucket(target: Target) -> None:
    from ckptbench.backends.s3.backend import S3Backend

    backend = S3Backend(target, TransferSettings(), Meter())
    backend.request("create", "", lambda: backend.call("create_bucket"))


def _create_container(target: Target) -> None:
    from ckptbench.backends.azure.backend import AzureBackend

    backend = AzureBackend(target, TransferSettings(), Meter())
    backend.request("create", "", backend.container.create_container)
