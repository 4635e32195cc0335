"""The connections to one endpoint, spread over the addresses that DNS gives for it."""

import itertools
import os
import random
import threading
from collections import deque
from contextlib import suppress
from urllib.parse import urlsplit

import pycurl

from ckptbench.backends.base import Backend
from ckptbench.backends.http.spreading import addresses_in_turn, with_port
from ckptbench.backends.lean.handle import Handle, Options
from ckptbench.backends.lean.messages import Answer, Request
from ckptbench.errors import (
    RejectedError,
    StorageError,
    TransientError,
    UnreachableError,
    host_failure,
)

_UNTRUSTED = (pycurl.E_PEER_FAILED_VERIFICATION, pycurl.E_SSL_CACERT_BADFILE)
_OUT_OF_REACH = (
    pycurl.E_COULDNT_CONNECT,
    pycurl.E_COULDNT_RESOLVE_HOST,
    pycurl.E_COULDNT_RESOLVE_PROXY,
)
_CAUSES = {
    pycurl.E_PARTIAL_FILE: "the answer ended early",
    pycurl.E_UNSUPPORTED_PROTOCOL: "the answer is not HTTP",
    pycurl.E_FTP_WEIRD_SERVER_REPLY: "the answer is not HTTP",
}


class Pool:
    def __init__(
        self, backend: Backend, url: str, authorities: str, proxy: str | None, options: Options
    ) -> None:
        """`authorities` and `proxy` are those that the SDK would take."""
        place = urlsplit(url)
        self._name = place.hostname or ""
        self._port = place.port or (443 if place.scheme == "https" else 80)
        self._host = place.netloc.rpartition("@")[2]
        self._url, self._is_direct = f"{place.scheme}://{self._host}", not proxy
        file, folder = (None, authorities) if os.path.isdir(authorities) else (authorities, None)
        self._options = {
            pycurl.CAINFO: file and os.fsencode(file),
            pycurl.CAPATH: folder and os.fsencode(folder),
            pycurl.PROXY_CAINFO: file and os.fsencode(file),
            pycurl.PROXY: proxy or "",
            pycurl.NOPROXY: "",
            **options,
        }
        self._meter, self._timeouts_s = backend.meter, backend.timeouts_s
        self._idle: deque[Handle] = deque()
        self._closed: deque[Handle] = deque()
        """Handles that have lost their connections. They keep their TLS sessions."""
        self._turns = itertools.count(random.randrange(2**16))

    @classmethod
    def like_requests(cls, backend: Backend, url: str, options: Options) -> "Pool":
        """Take the authorities and the proxy that an SDK which is built on `requests` would."""
        import requests.utils

        variables = map(os.environ.get, ("REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE"))
        own, usual = backend.target.options.get("ca_bundle"), requests.utils.DEFAULT_CA_BUNDLE_PATH
        proxy = requests.utils.select_proxy(url, requests.utils.get_environ_proxies(url))
        return cls(backend, url, next(filter(None, (own, *variables, usual))), proxy, options)

    def send(self, request: Request, *, is_new: bool = False) -> Answer:
        """Make one request. With `is_new` it opens a connection, which then joins the others."""
        connected = None if is_new else self._take()
        handle = connected or self._unconnected()
        try:
            are_several = not connected and self._resolve(handle)
            answer = handle.exchange(request, self._meter.advance)
            if not connected:
                handle.address = with_port(handle.peer, self._port) if are_several else None
            elif handle.has_just_connected:  # libcurl repeats what a closing connection has lost.
                self._meter.record_retry("get" if request.wanted else "put", request.size_bytes)
            if handle.address:
                self._meter.via[threading.get_ident()] = handle.address
            if request.body and answer.status < 300 and not handle.has_sent_all(request.body):
                raise TransientError("the store answered before it had the whole upload")
        except pycurl.error as error:
            self._closed.append(handle)
            raise self._failure(*error.args) from error
        except StorageError:
            self._closed.append(handle)
            raise
        self._idle.append(handle)
        answer.check()
        return answer

    def drop_closed(self) -> int:
        """Set aside the idle connections that the store has closed, and count all that are."""
        with suppress(IndexError):
            for _ in range(len(self._idle)):
                handle = self._idle.popleft()
                (self._idle if handle.is_connected else self._closed).append(handle)
        return len(self._closed)

    def _take(self) -> Handle | None:
        with suppress(IndexError):
            while not (handle := self._idle.popleft()).is_connected:
                self._closed.append(handle)
            return handle
        return None

    def _unconnected(self) -> Handle:
        with suppress(IndexError):
            return self._closed.popleft()
        return Handle(self._url, self._options, self._timeouts_s)

    def _resolve(self, handle: Handle) -> bool:
        """Have a new connection try the next address first. Returns whether there are several."""
        if not self._is_direct:
            return False
        try:
            addresses, are_several = addresses_in_turn(self._name, self._port, next(self._turns))
        except OSError as error:
            cause = f"{self._host}: {error.strerror or error}"
            raise host_failure(error) or UnreachableError(cause) from error
        if self._name not in addresses:
            listed = ",".join(f"[{each}]" if ":" in each else each for each in addresses)
            handle.resolve_to(f"{self._name}:{self._port}:{listed}")
        return are_several

    def _failure(self, code: int, message: str) -> StorageError:
        if code in _UNTRUSTED:
            advice = "name a private CA in --storage-option ca_bundle=FILE"
            return RejectedError(f"{self._host}: certificate verify failed: {message}; {advice}")
        if code == pycurl.E_OPERATION_TIMEDOUT:
            return UnreachableError(f"{self._host} gave no answer")
        kind = UnreachableError if code in _OUT_OF_REACH else TransientError
        return kind(f"{self._host}: {_CAUSES.get(code, message)}")
