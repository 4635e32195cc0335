"""Spread a rank's requests over a store's endpoints, and its connections over their addresses."""

import functools
import itertools
import random
import socket
import ssl
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, Generic, TypeVar
from urllib.parse import urlsplit

from urllib3.exceptions import ConnectTimeoutError, NameResolutionError
from urllib3.util import create_urllib3_context

from ckptbench.backends.meter import Meter

T = TypeVar("T")
# A dead endpoint fails at once, so it would always be the idlest and take every retry.
_REST_S = 5.0


class Endpoints(Generic[T]):
    """One client for each URL. A request takes the one with the fewest requests in flight."""

    def __init__(self, clients: Mapping[str, T], meter: Meter) -> None:
        self.clients = dict(clients)
        self._meter, self._lock = meter, threading.Lock()
        self._urls = random.sample(list(clients), len(clients))  # Ranks start at different ones.
        self._only = nullcontext(clients[self._urls[0]]) if len(clients) == 1 else None
        self._busy = dict.fromkeys(clients, 0)
        self._rests_until_s = dict.fromkeys(clients, 0.0)

    def take(self, thread: int) -> str:
        with self._lock:
            now_s = time.monotonic()
            url = min(self._urls, key=lambda u: (self._rests_until_s[u] > now_s, self._busy[u]))
            self._urls.append(self._urls.pop(self._urls.index(url)))
            self._busy[url] += 1
        if len(self._urls) > 1:
            self._meter.via[thread] = urlsplit(url).netloc.rpartition("@")[2]
        return url

    def give_back(self, url: str, *, failed: bool = False) -> None:
        with self._lock:
            self._busy[url] -= 1
            if failed:
                self._rests_until_s[url] = time.monotonic() + _REST_S

    def one(self, is_its_fault: Callable[[Exception], bool]) -> AbstractContextManager[T]:
        """Lend a client. After an error that `is_its_fault`, its endpoint rests for a while."""
        return self._only or self._chosen(is_its_fault)

    @contextmanager
    def _chosen(self, is_its_fault: Callable[[Exception], bool]) -> Iterator[T]:
        url, failed = self.take(threading.get_ident()), False
        try:
            yield self.clients[url]
        except Exception as error:
            failed = is_its_fault(error)
            raise
        finally:
            self.give_back(url, failed=failed)


def addresses_in_turn(name: str, port: int, turn: int) -> tuple[list[str], bool]:
    """List a host's addresses, each turn from the next one on. Also tells if it has several."""
    found = socket.getaddrinfo(name, port, type=socket.SOCK_STREAM)
    # IPv4 and IPv6 addresses lead to the same servers, so the second family is a fallback.
    usual = sorted({str(each[4][0]) for each in found if each[0] == found[0][0]})
    every = [str(each[4][0]) for each in found]
    turn %= len(usual)
    return list(dict.fromkeys([*usual[turn:], *usual[:turn], *every])), len(usual) > 1


def with_port(name: str, port: int) -> str:
    return f"[{name}]:{port}" if ":" in name else f"{name}:{port}"


@functools.cache
def _trusting(file: str | None, folder: str | None) -> ssl.SSLContext:
    context = create_urllib3_context()
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT  # As botocore has it.
    context.load_verify_locations(file, folder)
    return context


def spread_connections(pool_manager: Any, meter: Meter) -> None:
    """Have urllib3 open each new connection to the next of the addresses that DNS gives."""
    turns = itertools.count(random.randrange(2**16))

    def spreading(pool: Any) -> type:
        connection = type("Connection", (_Spread, pool.ConnectionCls), {})
        connection.turns, connection.meter = turns, meter  # type: ignore[attr-defined]
        return type(pool.__name__, (pool,), {"ConnectionCls": connection})

    pools = pool_manager.pool_classes_by_scheme
    pool_manager.pool_classes_by_scheme = {name: spreading(pool) for name, pool in pools.items()}


class _Spread:
    """The name stays the connection's host, so signatures and certificates are as before."""

    turns: Iterator[int]
    meter: Meter
    port: int
    _dns_host: str
    _address: str | None = None

    def _new_conn(self: Any) -> socket.socket:
        name, self._address = self._dns_host, None
        try:
            (*addresses, last), are_several = addresses_in_turn(name, self.port, next(self.turns))
        except socket.gaierror as error:
            raise NameResolutionError(name, self, error) from error
        try:
            for address in (*addresses, last):
                self._dns_host = address
                try:
                    connection: socket.socket = super()._new_conn()  # type: ignore[misc]
                    break
                except ConnectTimeoutError:  # A refusal is one of these too.
                    if address == last:
                        raise
        finally:
            self._dns_host = name
        self._address = with_port(address, self.port) if are_several else None
        return connection

    def connect(self: Any) -> None:
        """urllib3 would load all the authorities anew for each connection, in 0.1 s of CPU time."""
        is_usual = getattr(self, "cert_reqs", None) == "CERT_REQUIRED" and not self.cert_file
        if is_usual and (self.ca_certs or self.ca_cert_dir):
            self.ssl_context = _trusting(self.ca_certs, self.ca_cert_dir)
            self.ca_certs = self.ca_cert_dir = None
        super().connect()  # type: ignore[misc]

    def getresponse(self) -> Any:
        if self._address:
            self.meter.via[threading.get_ident()] = self._address
        return super().getresponse()  # type: ignore[misc]
