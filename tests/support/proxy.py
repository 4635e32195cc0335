"""An HTTP proxy in front of a test server, which records requests and can spoil them."""

import http.client
import socket
import struct
import threading
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

from msgspec import structs


@dataclass
class Answer:
    status: int | None
    """`None` drops the connection with no answer."""
    body: bytes = b""
    headers: dict = field(default_factory=dict)
    cut_at: int | None = None
    """Reset the connection after this many bytes of the body."""
    then_closes: bool = False
    """Close the connection unannounced, as a store does an idle one."""


@dataclass
class Request:
    method: str
    path: str
    headers: dict
    body: bytes
    upstream: str

    @property
    def url(self):
        return unquote(self.path)

    def forward(self):
        connection = http.client.HTTPConnection(self.upstream)
        try:
            connection.request(self.method, self.path, self.body, self.headers)
            response = connection.getresponse()
            headers = {name.title(): value for name, value in response.getheaders()}
            return Answer(response.status, response.read(), headers)
        finally:
            connection.close()


def s3_error(status, code):
    return Answer(
        status, f"<Error><Code>{code}</Code><Message>on purpose</Message></Error>".encode()
    )


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def _serve(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        proxy = self.server
        request = Request(self.command, self.path, dict(self.headers), body, proxy.upstream)
        proxy.seen.append(f"{request.method} {request.url}")
        answer = proxy.rule(request) or request.forward()
        if answer.status is None:
            self.close_connection = True
            return
        headers = dict(answer.headers)
        for name in ("Transfer-Encoding", "Connection"):
            headers.pop(name, None)
        if self.command != "HEAD":
            headers["Content-Length"] = len(answer.body)
        if "Location" in headers:
            port = proxy.upstream.rpartition(":")[2]
            headers["Location"] = headers["Location"].replace(f":{port}/", f":{proxy.server_port}/")
        self.send_response_only(answer.status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(answer.body[: answer.cut_at])
        if answer.then_closes:
            self.close_connection = True
        if answer.cut_at is not None:
            self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            self.close_connection = True

    do_GET = do_PUT = do_POST = do_HEAD = do_DELETE = _serve

    def handle(self):
        with suppress(ConnectionError):
            super().handle()

    def log_message(self, *_):
        pass


class _Proxy(ThreadingHTTPServer):
    request_queue_size = 256


@contextmanager
def proxied(target, rule=lambda request: None, tls=None):
    """Yields the proxy, with `.target` and `.seen`. A rule returns an `Answer`, or `None`."""
    with _Proxy(("127.0.0.1", 0), _Handler) as proxy:
        proxy.upstream, proxy.rule, proxy.seen = urlsplit(target.endpoint_url).netloc, rule, []
        if tls:
            proxy.socket = tls.wrap_socket(proxy.socket, server_side=True)
        url = f"{'https' if tls else 'http'}://127.0.0.1:{proxy.server_port}"
        proxy.target = structs.replace(
            target, endpoint_url=url + urlsplit(target.endpoint_url).path
        )
        threading.Thread(target=proxy.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield proxy
        finally:
            proxy.shutdown()


def first(count, matches, answer):
    """A rule that spoils the first few requests that match."""
    left, lock = [count], threading.Lock()

    def rule(request):
        with lock:
            hit = matches(request) and left[0] > 0
            left[0] -= hit
        return (answer(request) if callable(answer) else answer) if hit else None

    return rule
