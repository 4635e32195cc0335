"""The throughput of one rank and of one core, against servers that cost almost nothing."""

import contextlib
import json
import os
import socket
import ssl
import sys
import threading
import time
from collections.abc import Callable, Iterator
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from benchmarks.closing import nginx_serving
from benchmarks.harness import OURS, Figures, Row, Setup, output_of
from ckptbench.backends.lean import handle
from ckptbench.planning.targets import Target
from ckptbench.transfer.extents import Extent, PlainMemory
from ckptbench.units import MIB
from tests.support.servers import store_at

_SIZE_BYTES, _PART_BYTES, _PASSES = 512 * MIB, 8 * MIB, 4
_PER_SECOND, _PER_CORE = "MB/s", "MB a CPU second"


class _Sink(BaseHTTPRequestHandler):
    """Accepts any upload to GCS. Without TLS the kernel drops the bytes, and never copies them."""

    protocol_version, rbufsize = "HTTP/1.1", 0

    def do_POST(self) -> None:
        left_bytes, buffer = int(self.headers["Content-Length"]), bytearray(MIB)
        flags = 0 if isinstance(self.connection, ssl.SSLSocket) else socket.MSG_TRUNC
        while left_bytes:
            left_bytes -= self.connection.recv_into(buffer, min(left_bytes, MIB), flags)
        self.wfile.write(b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\n{}")

    def do_GET(self) -> None:
        self.wfile.write(b"HTTP/1.1 404 Not Found\r\nContent-Length: 0\r\n\r\n")


class _SinkServer(ThreadingHTTPServer):
    request_queue_size = 128


@contextlib.contextmanager
def _sink(scheme: str, certificate: Path) -> Iterator[str]:
    with _SinkServer(("127.0.0.1", 0), _Sink) as server:
        if scheme == "https":
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(certificate)
            server.socket = context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"{scheme}://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def one_rank(setup: Setup) -> Iterator[Row]:
    """One process's uploads to a sink, and its downloads from nginx in memory."""

    def client(*words: object) -> Figures:
        return dict(json.loads(output_of(sys.executable, "-m", __name__, *words)))

    with nginx_serving(os.urandom(MIB) * (_SIZE_BYTES // MIB)) as (urls, authority):
        for url in urls:
            scheme = url.partition(":")[0]
            with _sink(scheme, Path(authority).with_name("server.pem")) as sink:
                medians = setup.in_turns(
                    {
                        "upload": partial(client, "upload", sink, authority),
                        OURS: partial(client, "download", url, authority),
                        "no turns": partial(client, "download-without-turns", url, authority),
                    }
                )
            for figure in (_PER_SECOND, _PER_CORE):
                yield medians.row(f"upload, {scheme}", figure, [OURS], "upload")
                yield medians.row(f"download, {scheme}", figure, ["no turns"])


def _rates(move: Callable[[], None]) -> Figures:
    start_s, start_cpu_s = time.monotonic(), time.process_time()
    for _ in range(_PASSES):
        move()
    moved_mb = _PASSES * _SIZE_BYTES / 1e6
    return {
        _PER_SECOND: moved_mb / (time.monotonic() - start_s),
        _PER_CORE: moved_mb / (time.process_time() - start_cpu_s),
    }


def _be_the_client(work: str, url: str, authority: str) -> Figures:
    if work == "download-without-turns":
        handle._RECEIVERS = dict.fromkeys(handle._RECEIVERS, contextlib.nullcontext())
    options = {"ca_bundle": authority}
    target = Target(name="", backend="gcs", place="gs://b", endpoint_url=url, options=options)
    memory = PlainMemory(memoryview(bytearray(b"1") * _SIZE_BYTES))
    parts = [Extent(str(at), memory, at, _PART_BYTES) for at in range(0, _SIZE_BYTES, _PART_BYTES)]
    settings = {"client": "lean", "concurrency": 32, "part_size_bytes": _PART_BYTES}
    with store_at(target, backend="gcs", **settings) as store:
        store.connect()
        if work == "upload":
            return _rates(partial(store.write, parts))
        return _rates(partial(store.read, [Extent("object", memory, 0, _SIZE_BYTES)]))


if __name__ == "__main__":
    print(json.dumps(_be_the_client(*sys.argv[1:])))
