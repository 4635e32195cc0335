"""Stores that close connections, when idle or after some requests: nginx with TLS before MinIO."""

import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from msgspec import structs

from benchmarks.harness import ONE_RANK, RATES, Row, Setup, need, rates
from ckptbench.planning.targets import Target
from ckptbench.runner import sandbox
from tests.support import servers
from tests.support.command import wait_until
from tests.support.link import behind_link
from tests.support.tls import private_ca

_REST_S = 30
_NGINX = """
daemon off; master_process off; pid {folder}/pid; error_log {folder}/log; events {{}}
http {{
    access_log off; client_max_body_size 0; {closing}
    upstream store {{ server {upstream}; keepalive 64; keepalive_requests 1000000; }}
    server {{
        listen 127.0.0.1:{port} ssl;
        ssl_certificate {folder}/server.pem; ssl_certificate_key {folder}/server.pem;
        location / {{
            proxy_pass http://store; proxy_http_version 1.1;
            proxy_set_header Host $http_host; proxy_set_header Connection "";
            proxy_buffering off; proxy_request_buffering off;
        }}
    }}
}}
"""
_STATIC = """
daemon off; master_process off; pid {folder}/pid; error_log {folder}/log; events {{}}
http {{
    access_log off; sendfile on; keepalive_requests 1000000;
    server {{
        listen 127.0.0.1:{plain_port}; listen 127.0.0.1:{port} ssl;
        ssl_certificate {folder}/server.pem; ssl_certificate_key {folder}/server.pem;
        location /download/ {{ root {folder}; try_files /object =404; }}
        location / {{ return 404; }}
    }}
}}
"""


@contextmanager
def _nginx(config: str, **values: object) -> Iterator[tuple[Path, str, str]]:
    """Yield its folder, its URL and its CA."""
    need("nginx")
    with tempfile.TemporaryDirectory(dir="/dev/shm") as name:
        folder, port = Path(name), sandbox.free_port()
        authority, _ = private_ca(folder)
        (folder / "nginx.conf").write_text(config.format(folder=folder, port=port, **values))
        command = ["nginx", "-e", folder / "log", "-c", folder / "nginx.conf"]
        with subprocess.Popen(command) as nginx:
            try:
                wait_until((folder / "pid").exists)
                yield folder, f"https://127.0.0.1:{port}", str(authority)
            finally:
                nginx.kill()


@contextmanager
def behind_nginx(store: Target, closing: str) -> Iterator[Target]:
    upstream = store.endpoint_url.removeprefix("http://")
    with _nginx(_NGINX, closing=closing, upstream=upstream) as (_, url, authority):
        yield servers.with_options(structs.replace(store, endpoint_url=url), ca_bundle=authority)


@contextmanager
def nginx_serving(data: bytes) -> Iterator[tuple[list[str], str]]:
    """Serve these bytes as every object of GCS. Yields a plain URL, a TLS one and the CA."""
    plain_port = sandbox.free_port()
    with _nginx(_STATIC, plain_port=plain_port) as (folder, url, authority):
        (folder / "object").write_bytes(data)
        yield [f"http://127.0.0.1:{plain_port}", url], authority


def after_a_rest(setup: Setup) -> Iterator[Row]:
    """64 MiB after 30 s of rest, 10 ms from a store that closes idle connections, beside none."""
    work = ("--workload", "mb", "--size-per-rank", "64MiB", "--strategy", "sync", *ONE_RANK)
    work += ("--warmup", 1, "--iterations", 1)
    rest = ("--interval", _REST_S, "--between", f"sleep {_REST_S}")
    with (
        servers.s3("/dev/shm") as store,
        behind_nginx(store, "keepalive_timeout 5s;") as near,
        behind_link(near, rate=200e6, delay_s=0.01) as link,
    ):
        far = structs.replace(link, endpoint_url=link.endpoint_url.replace("http:", "https:"))
        unrested = partial(rates, *servers.flags(far), *work)
        medians = setup.in_turns({"rested": partial(unrested, *rest), "no rest": unrested})
    for figure in RATES:
        yield medians.row("after a rest", figure, ["no rest"], "rested", least=0.95)


def after_100_requests(setup: Setup) -> Iterator[Row]:
    """`kb` on a store that closes each connection after 100 requests, beside one that does not."""
    work = ("--workload", "kb", "--strategy", "sync", *ONE_RANK, "--warmup", 0, "--iterations", 4)
    with (
        servers.s3("/dev/shm") as store,
        behind_nginx(store, "keepalive_requests 100;") as closing,
        behind_nginx(store, "keepalive_requests 1000000;") as keeping,
    ):
        targets = {"closing": closing, "never closing": keeping}
        medians = setup.in_turns(
            {name: partial(rates, *servers.flags(each), *work) for name, each in targets.items()}
        )
    for figure in RATES:
        yield medians.row("100 requests", figure, ["never closing"], "closing", least=0.9)
