"""A TCP relay on loopback that acts as a slow or distant link."""

import asyncio
import socket
import threading
import time
from contextlib import contextmanager, suppress
from urllib.parse import urlsplit

from msgspec import structs

CHUNK_BYTES = 256 * 1024
# A sleep overshoots. This much idle time may be made up for, so that the rate stays true.
SLACK_S = 0.004


class Pace:
    """The rate may be a function of the bytes that have passed."""

    def __init__(self, bytes_per_s):
        self._rate = bytes_per_s if callable(bytes_per_s) else lambda _: bytes_per_s
        self._free_s, self._passed_bytes = 0.0, 0

    def passed_s(self, size, now_s):
        """When that many more bytes have passed."""
        if not (bytes_per_s := self._rate(self._passed_bytes)):
            return now_s
        self._passed_bytes += size
        self._free_s = max(self._free_s, now_s - SLACK_S) + size / bytes_per_s
        return self._free_s


class Link:
    """Rates are bytes a second, in each direction. `delay_s` is added to each round trip."""

    def __init__(self, upstream, rate=None, connection_rate=None, delay_s=0.0):
        self._upstream, self._connection_rate, self._delay_s = upstream, connection_rate, delay_s
        self._up, self._down = Pace(rate), Pace(rate)
        self._relays = set()

    async def relay(self, reader, writer):
        self._relays.add(task := asyncio.current_task())  # The loop holds its tasks only weakly.
        task.add_done_callback(self._relays.discard)
        with suppress(OSError, asyncio.CancelledError):
            far_reader, far_writer = await asyncio.open_connection(*self._upstream, limit=2**20)
            try:
                await asyncio.gather(
                    self._carry(reader, far_writer, self._up, 0),
                    self._carry(far_reader, writer, self._down, self._delay_s),
                )
            finally:
                far_writer.close()
        writer.close()

    async def _carry(self, reader, writer, shared, delay_s):
        own, queue = Pace(self._connection_rate), asyncio.Queue(64)

        async def receive():
            with suppress(OSError):
                while chunk := await reader.read(CHUNK_BYTES):
                    await queue.put((time.monotonic() + delay_s, chunk))
            await queue.put((0, b""))

        receiving = asyncio.create_task(receive())
        try:
            while (entry := await queue.get())[1]:
                due_s, chunk = entry
                await asyncio.sleep(max(due_s - time.monotonic(), 0))
                now_s = time.monotonic()
                due_s = max(pace.passed_s(len(chunk), now_s) for pace in (own, shared))
                await asyncio.sleep(max(due_s - now_s, 0))
                writer.write(chunk)
                await writer.drain()
            writer.write_eof()
        finally:
            receiving.cancel()


@contextmanager
def behind_link(target, listen=("127.0.0.1", 0), **shape):
    """Yields the target as it is reached through a `Link`."""
    address, loop = urlsplit(target.endpoint_url), asyncio.new_event_loop()
    link, stop = Link((address.hostname, address.port), **shape), asyncio.Event()

    async def serve():
        server = await asyncio.start_server(link.relay, sock=listener, limit=2**20, backlog=512)
        await stop.wait()
        server.close()

    def work():
        with asyncio.Runner(loop_factory=lambda: loop) as runner:
            runner.run(serve())

    with socket.create_server(listen, backlog=512) as listener:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        url = f"http://{listen[0]}:{listener.getsockname()[1]}{address.path}"
        thread = threading.Thread(target=work, daemon=True)
        thread.start()
        try:
            yield structs.replace(target, endpoint_url=url)
        finally:
            loop.call_soon_threadsafe(stop.set)
            thread.join(10)
