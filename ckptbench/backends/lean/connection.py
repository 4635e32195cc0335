"""One HTTP/1.1 connection, whose bodies go straight from and into the caller's memory."""

import select
import socket
import struct
from collections.abc import Callable, Iterator
from typing import NamedTuple

from ckptbench.backends.base import too_short
from ckptbench.backends.http.ranges import check_range
from ckptbench.backends.lean.openssl import TlsPeer, TlsStream
from ckptbench.errors import ClosedError, StorageError, TransientError
from ckptbench.units import KIB, MIB

_HEAD_BYTES, _MOST_TEXT_BYTES = 32 * KIB, MIB
# Up to here a copy is cheaper than a second call: head and body then leave in one packet.
_INLINE_BYTES = 32 * KIB
_STEP_BYTES = MIB

Progress = Callable[[int], None]


class Answer(NamedTuple):
    status: int
    headers: dict[str, str]
    """By their names in lower case."""
    text: str = ""
    """Its body, unless that went into the caller's memory."""


class Wanted(NamedTuple):
    """A range of an object, and the memory for it."""

    offset: int
    into: memoryview


class _PlainStream:
    def __init__(self, connection: socket.socket) -> None:
        self._socket = connection
        self.send, self.receive_some = connection.sendall, connection.recv_into

    def receive_much(self, into: memoryview) -> int:
        return self._socket.recv_into(into, 0, socket.MSG_WAITALL)

    def close(self) -> None:
        return


class Connection:
    def __init__(self, opened: socket.socket, silence_s: float, tls: TlsPeer | None) -> None:
        self._socket = opened
        self.is_reusable = self._was_used = False
        self.address: str | None = None
        """Set where its store has several."""
        opened.settimeout(None)  # Python's own timeout would cost a `poll` for each call.
        timeout = struct.pack("ll", int(silence_s), int(silence_s % 1 * 1e6))
        for option in (socket.SO_RCVTIMEO, socket.SO_SNDTIMEO):
            opened.setsockopt(socket.SOL_SOCKET, option, timeout)
        opened.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        opened.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._stream = TlsStream(opened, tls) if tls else _PlainStream(opened)
        self._buffer = memoryview(bytearray(_HEAD_BYTES))
        self._unread = b""

    @property
    def was_closed(self) -> bool:
        """Whether the store has closed it while it was idle."""
        poller = select.poll()
        poller.register(self._socket, select.POLLRDHUP)
        return bool(poller.poll(0))

    def close(self) -> None:
        self._stream.close()
        self._socket.close()

    def exchange(
        self, head: bytes, body: memoryview | None, wanted: Wanted | None, on_progress: Progress
    ) -> Answer:
        self.is_reusable, was_used, self._was_used = False, self._was_used, True
        try:
            is_sent = self._send(head, body, on_progress)
            version, status, headers = self._read_head()
        except ConnectionError as error:
            if was_used and not self._unread:
                raise ClosedError(f"the store closed the connection: {error}") from error
            raise
        text = ""
        if wanted and status in (200, 206):
            self._read_range(status, headers, wanted, on_progress)
        elif wanted and status < 300:
            raise TransientError(f"the store answered a read with the status {status}, and no data")
        elif not head.startswith(b"HEAD") and status not in (204, 304):
            text = self._read_text(headers)
        has_an_end = "content-length" in headers or "transfer-encoding" in headers
        stays_open = version == "HTTP/1.1" and headers.get("connection", "").lower() != "close"
        self.is_reusable = is_sent and has_an_end and stays_open and not self._unread
        if status < 300 and not is_sent:
            raise TransientError("the store answered before it had the whole upload")
        return Answer(status, headers, text)

    def _send(self, head: bytes, body: memoryview | None, on_progress: Progress) -> bool:
        """Returns false if the store hung up. It may have said why, as in a refusal."""
        try:
            if body is None or len(body) <= _INLINE_BYTES:
                self._stream.send(head + body if body else head)
                return True
            self._stream.send(head)
            for start in range(0, len(body), _STEP_BYTES):
                self._stream.send(step := body[start : start + _STEP_BYTES])
                on_progress(len(step))
        except (BrokenPipeError, ConnectionResetError):
            return False
        return True

    def _read_head(self) -> tuple[str, int, dict[str, str]]:
        while True:
            first, *lines = self._read_until(b"\r\n\r\n").decode("latin-1").split("\r\n")
            version, _, rest = first.partition(" ")
            if not (version.startswith("HTTP/") and rest[:3].isdecimal()):
                raise TransientError("the answer is not HTTP")
            if not rest.startswith("1"):
                pairs = (line.partition(":") for line in lines)
                return version, int(rest[:3]), {n.lower(): v.strip() for n, _, v in pairs}

    def _read_range(
        self, status: int, headers: dict[str, str], wanted: Wanted, on_progress: Progress
    ) -> None:
        offset, into = wanted
        check_range(headers.get("content-range"), offset, len(into))
        length = _number(headers["content-length"]) if "content-length" in headers else None
        is_all_of_it = status == 200 and offset > 0 and length != len(into)
        if is_all_of_it or (length or 0) > len(into):
            raise StorageError("the store ignored the range that was asked for")
        if length is not None and length < len(into):
            raise too_short(offset + len(into))
        if "transfer-encoding" not in headers:
            self._fill(into, on_progress)
            return
        done = 0
        for size in self._chunk_sizes():
            if done + size > len(into):
                raise StorageError("the store ignored the range that was asked for")
            self._fill(into[done : done + size], on_progress)
            done += size
        if done < len(into):
            raise too_short(offset + len(into))

    def _read_text(self, headers: dict[str, str]) -> str:
        text = bytearray()
        if "transfer-encoding" in headers:
            sizes = self._chunk_sizes()
        elif "content-length" in headers:
            sizes = iter([_number(headers["content-length"])])
        else:
            while len(self._unread) < _MOST_TEXT_BYTES and self._receive():
                pass
            return self._unread.decode(errors="replace")
        for size in sizes:
            if len(text) + size > _MOST_TEXT_BYTES:
                raise TransientError("the answer is far too long")
            self._fill(part := memoryview(bytearray(size)), lambda _: None)
            text += part
        return text.decode(errors="replace")

    def _chunk_sizes(self) -> Iterator[int]:
        """Yield the size of each chunk, which the caller reads before it asks for the next."""
        while size := _number(self._read_until(b"\r\n").partition(b";")[0], base=16):
            yield size
            self._read_until(b"\r\n")
        while self._read_until(b"\r\n"):
            pass

    def _fill(self, into: memoryview, on_progress: Progress) -> None:
        done = min(len(self._unread), len(into))
        into[:done], self._unread = self._unread[:done], self._unread[done:]
        while done < len(into):
            step = into[done : done + _STEP_BYTES]
            # OpenSSL's buffer would take more than a short read asks for.
            receive = (
                self._stream.receive_much if len(step) > _HEAD_BYTES else self._stream.receive_some
            )
            if not (count := receive(step)):
                raise TransientError("the answer ended early")
            done += count
            on_progress(count)

    def _read_until(self, end: bytes) -> bytes:
        while end not in self._unread:
            if len(self._unread) > _MOST_TEXT_BYTES:
                raise TransientError("the answer is not HTTP")
            if not self._receive():
                raise ConnectionResetError("it gave no whole answer")
        found, _, self._unread = self._unread.partition(end)
        return found

    def _receive(self) -> int:
        count: int = self._stream.receive_some(self._buffer)
        self._unread += self._buffer[:count]
        return count


def _number(text: str | bytes, base: int = 10) -> int:
    try:
        return abs(int(text, base))
    except ValueError:
        raise TransientError("the answer has no valid length") from None
