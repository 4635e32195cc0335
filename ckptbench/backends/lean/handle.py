"""A libcurl handle with one connection of its own, which one thread uses at a time."""

import math
import os
import select
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext, suppress

import pycurl

from ckptbench.backends.http.bodies import ViewReader
from ckptbench.backends.lean.messages import Answer, Request
from ckptbench.units import KIB
from ckptbench.version import __version__

# A transfer up to this size is one blocking call, with one timeout for all of it.
_SMALL_BYTES = 32 * KIB
_BUFFER_BYTES = 1024 * KIB
_NO_USUAL_HEADERS = {"Accept": "", "Content-Type": "", "Expect": ""}
_POLL_EVENTS = {
    pycurl.POLL_IN: select.POLLIN,
    pycurl.POLL_OUT: select.POLLOUT,
    pycurl.POLL_INOUT: select.POLLIN | select.POLLOUT,
}
_RECEIVERS = {"http": threading.Semaphore(1), "https": threading.Semaphore(3)}
"""A download takes the GIL for every 16 KiB, so downloads take turns at emptying their sockets.

Decrypting takes about three times as long as the rest, and needs no GIL.
"""

Options = Mapping[int, object]


class Handle:
    def __init__(self, url: str, options: Options, timeouts_s: tuple[float, float]) -> None:
        self._url, (self._connect_s, self._silence_s) = url, timeouts_s
        self._receivers = _RECEIVERS[url.partition(":")[0]]
        # The connection lies in a share, so that both of libcurl's interfaces can use it.
        self._share = pycurl.CurlShare()
        for data in (pycurl.LOCK_DATA_CONNECT, pycurl.LOCK_DATA_SSL_SESSION, pycurl.LOCK_DATA_DNS):
            self._share.setopt(pycurl.SH_SHARE, data)
        self._curl, self._multi, self._poller = pycurl.Curl(), pycurl.CurlMulti(), select.poll()
        self._multi.setopt(pycurl.M_SOCKETFUNCTION, _watching(self._poller))
        usual = {
            pycurl.SHARE: self._share,
            pycurl.NOSIGNAL: True,
            pycurl.HTTP_VERSION: pycurl.CURL_HTTP_VERSION_1_1,
            pycurl.USERAGENT: f"ckptbench/{__version__}",
            pycurl.TCP_KEEPALIVE: True,
            pycurl.MAXAGE_CONN: 2**20,
            pycurl.CONNECTTIMEOUT_MS: _milliseconds(self._connect_s),
        }
        for option, value in {**usual, **options}.items():
            self._curl.setopt(option, value)
        self.address: str | None = None
        """Set where its store has several."""

    @property
    def is_connected(self) -> bool:
        """Whether it has a connection that the store has not closed."""
        descriptor = self._curl.getinfo(pycurl.ACTIVESOCKET)
        if descriptor < 0:
            return False
        poller = select.poll()
        poller.register(descriptor, select.POLLRDHUP)
        return not poller.poll(0)

    @property
    def has_just_connected(self) -> bool:
        return bool(self._curl.getinfo(pycurl.NUM_CONNECTS))

    @property
    def peer(self) -> str:
        return str(self._curl.getinfo(pycurl.PRIMARY_IP))

    def resolve_to(self, entry: str) -> None:
        """Give the addresses that its next connection tries in order, as `HOST:PORT:A,B`."""
        self._curl.setopt(pycurl.RESOLVE, [entry])

    def exchange(self, request: Request, on_progress: Callable[[int], None]) -> Answer:
        """Raises `pycurl.error` if no whole answer came."""
        answer = Answer(request.wanted)
        self._prepare(request, answer, on_progress)
        try:
            if request.size_bytes <= _SMALL_BYTES:
                self._curl.perform()
            else:
                self._transfer(request, answer, on_progress)
        except pycurl.error:
            if not answer.is_too_long:
                raise
        finally:  # The callbacks would keep the caller's memory alive.
            self._curl.unsetopt(pycurl.WRITEFUNCTION)
            self._curl.unsetopt(pycurl.HEADERFUNCTION)
            if request.body and request.size_bytes > _SMALL_BYTES:
                self._curl.unsetopt(pycurl.READFUNCTION)
                self._curl.unsetopt(pycurl.SEEKFUNCTION)
        answer.status = self._curl.getinfo(pycurl.RESPONSE_CODE)
        return answer

    def has_sent_all(self, body: memoryview) -> bool:
        return bool(self._curl.getinfo(pycurl.SIZE_UPLOAD_T) >= len(body))

    def _prepare(
        self, request: Request, answer: Answer, on_progress: Callable[[int], None]
    ) -> None:
        setopt, body, is_small = self._curl.setopt, request.body, request.size_bytes <= _SMALL_BYTES
        setopt(pycurl.URL, self._url + request.path)
        headers = {**_NO_USUAL_HEADERS, **request.headers}
        if request.wanted:
            offset, into = request.wanted
            headers["Range"] = f"bytes={offset}-{offset + len(into) - 1}"
        setopt(pycurl.HTTPHEADER, [f"{name}: {value}".encode() for name, value in headers.items()])
        if request.keys:
            setopt(pycurl.USERNAME, request.keys[0].encode())
            setopt(pycurl.PASSWORD, request.keys[1].encode())
        # libcurl allocates its buffers anew for each transfer.
        setopt(
            pycurl.BUFFERSIZE, _BUFFER_BYTES if request.wanted and not is_small else _SMALL_BYTES
        )
        setopt(pycurl.UPLOAD_BUFFERSIZE, _BUFFER_BYTES if body and not is_small else _SMALL_BYTES)
        setopt(pycurl.HTTPGET, True)
        if body is not None and is_small:
            setopt(pycurl.POSTFIELDS, bytes(body))
        elif body is not None:
            reader = ViewReader(body, on_progress)
            setopt(pycurl.UPLOAD, True)
            setopt(pycurl.INFILESIZE_LARGE, len(body))
            setopt(pycurl.READFUNCTION, reader.read)
            setopt(pycurl.SEEKFUNCTION, _rewinding(reader))
        setopt(pycurl.CUSTOMREQUEST, request.method)
        setopt(pycurl.TIMEOUT_MS, _milliseconds(self._silence_s) if is_small else 0)
        setopt(pycurl.HEADERFUNCTION, answer.head.extend)
        setopt(pycurl.WRITEFUNCTION, answer.write, use_memoryview=True)

    def _transfer(
        self, request: Request, answer: Answer, on_progress: Callable[[int], None]
    ) -> None:
        """Drive libcurl's multi interface, and give up after a silence of the socket."""
        turn: AbstractContextManager[object] = self._receivers if request.wanted else nullcontext()
        multi, told_bytes, heard_s = self._multi, 0, time.monotonic()
        multi.add_handle(self._curl)
        try:
            is_running = multi.socket_action(pycurl.SOCKET_TIMEOUT, 0)[1]
            while is_running:
                left_ms = _milliseconds(heard_s + self._silence_s - time.monotonic())
                timer_ms = multi.timeout()
                ready = self._poller.poll(left_ms if timer_ms < 0 else min(timer_ms, left_ms))
                if not ready and time.monotonic() - heard_s >= self._silence_s:
                    raise pycurl.error(pycurl.E_OPERATION_TIMEDOUT, "the socket is silent")
                with turn:
                    descriptor = ready[0][0] if ready else pycurl.SOCKET_TIMEOUT
                    is_running = multi.socket_action(descriptor, 0)[1]
                if ready:
                    heard_s = time.monotonic()
                if request.wanted and answer.received_bytes > told_bytes:
                    on_progress(answer.received_bytes - told_bytes)
                    told_bytes = answer.received_bytes
            for _, code, message in multi.info_read()[2]:
                raise pycurl.error(code, message)
        finally:
            multi.remove_handle(self._curl)


def _watching(poller: select.poll) -> Callable[..., None]:
    def watch(what: int, descriptor: int, *_: object) -> None:
        if what in _POLL_EVENTS:
            poller.register(descriptor, _POLL_EVENTS[what])
        else:
            with suppress(KeyError):
                poller.unregister(descriptor)

    return watch


def _rewinding(reader: ViewReader) -> Callable[[int, int], int]:
    def seek(offset: int, whence: int = os.SEEK_SET) -> int:
        reader.seek(offset, whence)
        return int(pycurl.SEEKFUNC_OK)

    return seek


def _milliseconds(seconds: float) -> int:
    return max(math.ceil(1000 * seconds), 1)
