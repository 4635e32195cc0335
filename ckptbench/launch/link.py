"""A rank's line to the coordinator: heartbeats, reports and its last words."""

import os
import signal
import threading
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NoReturn

from msgspec import Raw

from ckptbench.backends.meter import Meter
from ckptbench.errors import CommandError, PeerLostError, exit_code_of, gpu_failure, message_of
from ckptbench.launch.watch import START_ALLOWANCE_S
from ckptbench.launch.wire import Channel, Failed, Heartbeat, RankPlacement, Report, encode
from ckptbench.planning.secrets import Secrets
from ckptbench.redaction import redact


class Link:
    def __init__(
        self,
        channel: Channel,
        seat: RankPlacement,
        listen_fd: int | None,
        secrets: Secrets,
        console_fd: int | None,
    ) -> None:
        """With `console_fd`, a command's output is shown there, and stays on this host."""
        self.seat, self.secrets, self._console_fd = seat, secrets, console_fd
        self.listen_fd = listen_fd
        """Rank 0's socket for the group's rendezvous."""
        self.meter = Meter()
        self._channel = channel
        self._doing: dict[object, str] = {}
        self._resting_until_s = 0.0
        self._before_bytes = self._due_bytes = 0

    def report(self, body: object) -> None:
        self._channel.send(Report(self.seat.rank, Raw(encode(body))))

    @contextmanager
    def working(self, what: str) -> Iterator[None]:
        """Say what this rank does. Inside this, a meter that stops ticking means a hang."""
        token = object()
        self._doing[token] = what
        self.meter.tick()
        try:
            yield
        finally:
            del self._doing[token]
            self.meter.tick()

    @contextmanager
    def starting(self, what: str) -> Iterator[None]:
        """Work as in `working`, with time for what shows no progress, such as gloo's start."""
        self.excuse(START_ALLOWANCE_S + self.seat.world_size)
        with self.working(what):
            yield
        self.excuse(0)

    def excuse(self, seconds: float) -> None:
        """Say that the trainer trains for this long, so that a lack of I/O is no hang."""
        self._resting_until_s = time.monotonic() + seconds

    def rest(self, seconds: float) -> None:
        self.excuse(seconds)
        time.sleep(max(seconds, 0))

    def fail(self, error: BaseException) -> NoReturn:
        """Tell the coordinator, and wait to be killed: to exit would make the peers fail too."""
        ours = gpu_failure(error) or error
        output = redact(error.output) if isinstance(error, CommandError) else ""
        if output and self._console_fd is not None:
            with suppress(OSError):
                os.write(self._console_fd, f"{output}\n".encode())
            output = ""
        self._channel.send(
            Failed(
                rank=self.seat.rank,
                message=redact(message_of(ours)),
                exit_code=exit_code_of(ours),
                traceback=redact("".join(traceback.format_exception(error))),
                secondary=isinstance(error, PeerLostError),
                output=output,
            )
        )
        while True:
            time.sleep(60)

    def await_end(self) -> NoReturn:
        """Wait for the coordinator to stop the ranks, as it does after what was just reported."""
        while True:
            self.rest(60)

    def expect(self, size_bytes: int) -> None:
        """Say how much the save or load that starts now will move, for the live view."""
        self._before_bytes, self._due_bytes = self.meter.moved().size_bytes, size_bytes

    def beat_once(self) -> None:
        doing = ", ".join(dict.fromkeys(self._doing.copy().values()))
        request = " ".join(next(iter(self.meter.in_flight.copy().values()), ()))
        resting, moved = time.monotonic() < self._resting_until_s, self.meter.moved()
        beat = Heartbeat(
            rank=self.seat.rank,
            ticks=self.meter.ticks,
            doing=doing,
            request=request,
            resting=resting,
            moved=moved,
            done_bytes=max(moved.size_bytes - self._before_bytes, 0),
            due_bytes=self._due_bytes,
            failing_s=self.meter.outage.take_s(),
        )
        self._channel.send(beat)

    def beat(self, every_s: float) -> None:
        with suppress(OSError):
            while True:
                self.beat_once()
                time.sleep(every_s)
        os.killpg(0, signal.SIGKILL)  # The agent has gone. A rank leads a group of its own.

    def start_heartbeat(self, every_s: float) -> None:
        threading.Thread(target=self.beat, args=(every_s,), name="heartbeat", daemon=True).start()
