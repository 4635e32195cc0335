"""TLS through OpenSSL's own calls, each of which moves megabytes with the GIL released.

Python's `ssl` returns after every record of 16 KiB, and many threads then fight for the GIL.
"""

import ctypes
import errno
import functools
import ipaddress
import os
import socket
import ssl
import sys
import threading
from collections import deque
from contextlib import suppress
from ctypes import c_char_p, c_int, c_long, c_size_t, c_ulong, c_void_p
from typing import Any

import numpy as np

from ckptbench.errors import RejectedError

_P = c_void_p
_SIGNATURES: dict[str, tuple[Any, ...]] = {
    "TLS_client_method": (_P,),
    "SSL_CTX_new": (_P, _P),
    "SSL_CTX_ctrl": (c_long, _P, c_int, c_long, _P),
    "SSL_CTX_set_verify": (None, _P, c_int, _P),
    "SSL_CTX_load_verify_locations": (c_int, _P, c_char_p, c_char_p),
    "SSL_CTX_set_default_read_buffer_len": (None, _P, c_size_t),
    "SSL_new": (_P, _P),
    "SSL_set_fd": (c_int, _P, c_int),
    "SSL_ctrl": (c_long, _P, c_int, c_long, c_char_p),
    "SSL_get0_param": (_P, _P),
    "SSL_connect": (c_int, _P),
    "SSL_get1_session": (_P, _P),
    "SSL_set_session": (c_int, _P, _P),
    "SSL_SESSION_free": (None, _P),
    "SSL_get_verify_result": (c_long, _P),
    "SSL_read": (c_int, _P, _P, c_int),
    "SSL_write": (c_int, _P, _P, c_int),
    "X509_VERIFY_PARAM_set1_host": (c_int, _P, c_char_p, c_size_t),
    "X509_VERIFY_PARAM_set1_ip_asc": (c_int, _P, c_char_p),
    "X509_VERIFY_PARAM_set_hostflags": (None, _P, c_int),
    "X509_VERIFY_PARAM_set_flags": (c_int, _P, c_ulong),
    "X509_verify_cert_error_string": (c_char_p, c_long),
    "BIO_f_ssl": (_P,),
    "BIO_f_buffer": (_P,),
    "BIO_new": (_P, _P),
    "BIO_ctrl": (c_long, _P, c_int, c_long, _P),
    "BIO_push": (_P, _P, _P),
    "BIO_read": (c_int, _P, _P, c_int),
    "BIO_free_all": (None, _P),
    "ERR_get_error": (c_ulong,),
    "ERR_reason_error_string": (c_char_p, c_ulong),
    "ERR_clear_error": (None,),
}
# These are macros in OpenSSL's headers.
_SET_READ_AHEAD, _SET_SERVER_NAME, _SET_SSL, _SET_LEAST_VERSION = 41, 55, 109, 123
_VERIFY_PEER, _CLOSE_WITH_THE_BIO = 1, 1
_NO_PARTIAL_WILDCARDS, _PARTIAL_CHAIN = 0x4, 0x80000
_READ_AHEAD_BYTES = 256 * 1024


@functools.cache
def library() -> Any:
    """Find the OpenSSL that Python uses, or the system's if Python has it built in. May be None."""
    for name in (getattr(sys.modules["_ssl"], "__file__", None), "libssl.so.3", "libssl.so.1.1"):
        try:
            found = ctypes.CDLL(name, use_errno=True)
            for function, (result, *arguments) in _SIGNATURES.items():
                getattr(found, function).restype = result
                getattr(found, function).argtypes = arguments
        except (OSError, AttributeError):
            continue
        return found
    return None


_loading = threading.Lock()
"""All threads connect at once, and `functools.cache` would let each load the authorities."""


@functools.cache
def _context(authorities: str) -> int:
    """Load the trusted authorities once, for all connections."""
    calls = library()
    context: int = calls.SSL_CTX_new(calls.TLS_client_method())
    calls.SSL_CTX_ctrl(context, _SET_LEAST_VERSION, ssl.TLSVersion.TLSv1_2, None)
    calls.SSL_CTX_set_verify(context, _VERIFY_PEER, None)
    calls.SSL_CTX_ctrl(context, _SET_READ_AHEAD, 1, None)
    calls.SSL_CTX_set_default_read_buffer_len(context, _READ_AHEAD_BYTES)
    path = os.fsencode(authorities)
    places = (None, path) if os.path.isdir(authorities) else (path, None)
    if not calls.SSL_CTX_load_verify_locations(context, *places):
        calls.ERR_clear_error()
        raise RejectedError(f"{authorities} holds no certificate of an authority")
    return context


class TlsPeer:
    """A server's name, and a file or a folder of the authorities that may vouch for it."""

    def __init__(self, name: str, authorities: str) -> None:
        self.name, self.authorities = name, authorities
        self.sessions: deque[int] = deque()
        """Those of closed connections. Resuming one spares the costly check of the certificate."""


class TlsStream:
    """It needs a blocking socket, whose timeouts the kernel keeps."""

    def __init__(self, connection: socket.socket, peer: TlsPeer) -> None:
        calls = self._calls = library()
        with _loading:
            context = _context(peer.authorities)
        self._ssl = calls.SSL_new(context)
        self._peer, self._is_verified = peer, False
        inner = calls.BIO_new(calls.BIO_f_ssl())
        calls.BIO_ctrl(inner, _SET_SSL, _CLOSE_WITH_THE_BIO, self._ssl)
        # A read through a buffering BIO goes on, record after record, until it has all it wants.
        self._bio: int | None = calls.BIO_push(calls.BIO_new(calls.BIO_f_buffer()), inner)
        self._socket = connection
        try:
            self._offer_a_session()
            self._shake_hands(peer.name)
        except BaseException:
            self.close()
            raise
        self._is_verified = True

    def send(self, data: bytes | memoryview) -> None:
        pointer = data if isinstance(data, bytes) else np.frombuffer(data, np.uint8).ctypes.data
        self._call(self._calls.SSL_write, self._ssl, pointer, len(data))

    def receive_some(self, into: memoryview) -> int:
        return self._call(self._calls.SSL_read, self._ssl, _address(into), len(into))

    def receive_much(self, into: memoryview) -> int:
        return self._call(self._calls.BIO_read, self._bio, _address(into), len(into))

    def close(self) -> None:
        bio, self._bio = self._bio, None
        if bio:
            if self._is_verified and (session := self._calls.SSL_get1_session(self._ssl)):
                self._peer.sessions.append(session)
            self._socket.setblocking(False)  # OpenSSL sends a last record, which must not wait.
            self._calls.BIO_free_all(bio)
            self._calls.ERR_clear_error()

    def _offer_a_session(self) -> None:
        with suppress(IndexError):
            session = self._peer.sessions.pop()
            self._calls.SSL_set_session(self._ssl, session)
            self._calls.SSL_SESSION_free(session)

    def _shake_hands(self, name: str) -> None:
        calls, checks = self._calls, self._calls.SSL_get0_param(self._ssl)
        calls.X509_VERIFY_PARAM_set_hostflags(checks, _NO_PARTIAL_WILDCARDS)
        calls.X509_VERIFY_PARAM_set_flags(checks, _PARTIAL_CHAIN)
        if _is_an_address(name):
            is_set = calls.X509_VERIFY_PARAM_set1_ip_asc(checks, name.encode())
        else:
            encoded = name.rstrip(".").encode("idna")
            is_set = encoded and calls.X509_VERIFY_PARAM_set1_host(checks, encoded, len(encoded))
            calls.SSL_ctrl(self._ssl, _SET_SERVER_NAME, 0, encoded)
        if not (is_set and calls.SSL_set_fd(self._ssl, self._socket.fileno())):
            raise RejectedError(f"no certificate can be checked against the name '{name}'")
        try:
            if not self._call(calls.SSL_connect, self._ssl):
                raise ConnectionResetError("the store closed the connection in the TLS handshake")
        except ConnectionError:
            if code := calls.SSL_get_verify_result(self._ssl):
                reason = calls.X509_verify_cert_error_string(code).decode()
                raise ssl.SSLCertVerificationError(f"certificate verify failed: {reason}") from None
            raise

    def _call(self, function: Any, *arguments: object) -> int:
        """Give the count that a call returns, or 0 at the end of the stream."""
        while True:
            ctypes.set_errno(0)
            if (count := function(*arguments)) > 0:
                return int(count)
            number, code = ctypes.get_errno(), self._calls.ERR_get_error()
            self._calls.ERR_clear_error()
            if number == errno.EINTR:
                continue
            if number:
                raise OSError(number, os.strerror(number))
            reason = self._calls.ERR_reason_error_string(code) if code else None
            if reason and b"unexpected eof" not in reason:
                raise ConnectionError(f"TLS failed: {reason.decode()}")
            if function is self._calls.SSL_write:
                raise BrokenPipeError("the store closed the connection")
            return 0


def _address(view: memoryview) -> int:
    return ctypes.addressof(ctypes.c_char.from_buffer(view))


def _is_an_address(name: str) -> bool:
    try:
        ipaddress.ip_address(name)
    except ValueError:
        return False
    return True
