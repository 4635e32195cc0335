"""The connections to one endpoint, spread over the addresses that DNS gives for it."""

import itertools
import random
import socket
import ssl
import threading
from collections import deque
from collections.abc import Mapping
from contextlib import suppress
from urllib.parse import urlsplit

from ckptbench.backends.base import Backend
from ckptbench.backends.http.spreading import addresses_in_turn, with_port
from ckptbench.backends.lean import openssl
from ckptbench.backends.lean.connection import Answer, Connection, Wanted
from ckptbench.errors import (
    RejectedError,
    StorageError,
    TransientError,
    UnreachableError,
    host_failure,
)
from ckptbench.version import __version__


def obstacle_to(url: str, proxy: str | None) -> str | None:
    """Say why only the SDK can reach an endpoint, given the proxy that the SDK would take."""
    if proxy:
        return "a proxy lies between"
    if urlsplit(url).scheme == "https" and not openssl.library():
        return "no OpenSSL library was found"
    return None


class Pool:
    def __init__(self, backend: Backend, url: str, authorities: str) -> None:
        place = urlsplit(url)
        is_tls = place.scheme == "https"
        usual_port = 443 if is_tls else 80
        self._name, self._port = place.hostname or "", place.port or usual_port
        self.host = with_port(self._name, self._port).removesuffix(f":{usual_port}")
        """As the header of that name has it."""
        self._tls = openssl.TlsPeer(self._name, authorities) if is_tls else None
        self._meter, self._timeouts_s = backend.meter, backend.timeouts_s
        self._idle: deque[Connection] = deque()
        self._turns = itertools.count(random.randrange(2**16))
        self._common = f"Host: {self.host}\r\nUser-Agent: ckptbench/{__version__}\r\n"

    def send(
        self,
        method: str,
        path: str,
        headers: Mapping[str, str],
        *,
        body: memoryview | None = None,
        wanted: Wanted | None = None,
        is_new: bool = False,
    ) -> Answer:
        """Make one request. With `is_new` it opens a connection, which then joins the others."""
        lines = "".join([f"{name}: {value}\r\n" for name, value in headers.items()])
        if body is not None:
            lines += f"Content-Length: {len(body)}\r\n"
        if wanted:
            lines += f"Range: bytes={wanted.offset}-{wanted.offset + len(wanted.into) - 1}\r\n"
        head = f"{method} {path} HTTP/1.1\r\n{self._common}{lines}\r\n".encode()
        connection = (not is_new and self._take()) or self._open()
        if connection.address:
            self._meter.via[threading.get_ident()] = connection.address
        try:
            return connection.exchange(head, body, wanted, self._meter.advance)
        except OSError as error:
            raise self._failure(error) from error
        finally:
            if connection.is_reusable:
                self._idle.append(connection)
            else:
                connection.close()

    def drop_closed(self) -> int:
        """Drop the idle connections that the store has closed, and count them."""
        dropped = 0
        with suppress(IndexError):
            for _ in range(len(self._idle)):
                if (connection := self._idle.popleft()).was_closed:
                    connection.close()
                    dropped += 1
                else:
                    self._idle.append(connection)
        return dropped

    def _take(self) -> Connection | None:
        with suppress(IndexError):
            while (connection := self._idle.popleft()).was_closed:
                connection.close()
            return connection
        return None

    def _open(self) -> Connection:
        connect_s, silence_s = self._timeouts_s
        try:
            addresses, are_several = addresses_in_turn(self._name, self._port, next(self._turns))
            for address in addresses:
                try:
                    opened = socket.create_connection((address, self._port), connect_s)
                    break
                except OSError:
                    if address == addresses[-1]:
                        raise
        except OSError as error:
            raise host_failure(error) or UnreachableError(self._about(error)) from error
        try:
            connection = Connection(opened, silence_s, self._tls)
        except BaseException as error:
            opened.close()
            if isinstance(error, OSError):
                raise self._failure(error) from error
            raise
        connection.address = with_port(address, self._port) if are_several else None
        return connection

    def _failure(self, error: OSError) -> StorageError:
        if isinstance(error, ssl.SSLCertVerificationError):
            advice = "name a private CA in --storage-option ca_bundle=FILE"
            return RejectedError(f"{self.host}: {error.args[0]}; {advice}")
        if isinstance(error, BlockingIOError | TimeoutError):
            return UnreachableError(f"{self.host} gave no answer")
        return TransientError(self._about(error))

    def _about(self, error: OSError) -> str:
        return f"{self.host}: {error.strerror or error}"
