"""The launcher for this host: one agent, as a child of the leader."""

import os
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager

from ckptbench.launch.fleet import Fleet, Node
from ckptbench.launch.wire import Channel

_LOG_TAIL_BYTES = 4000
_BOOT = """\
import sys
fd, parent, *sys.path[:] = sys.argv[1:]
from ckptbench.launch.agent import serve_parent
serve_parent(int(fd), int(parent))
"""
# Thread pools do not survive a fork, and would compete with the I/O.
_ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1")


@contextmanager
def local_fleet() -> Iterator[Fleet]:
    """Returns at once, while the agent loads torch."""
    ours, theirs = socket.socketpair()
    with ours, tempfile.TemporaryFile() as log:
        with theirs:
            agent = subprocess.Popen(
                [sys.executable, "-c", _BOOT, str(theirs.fileno()), str(os.getpid()), *sys.path],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                pass_fds=[theirs.fileno()],
                env={**os.environ, **_ONE_THREAD, "GLOO_SOCKET_IFNAME": "lo"},
                start_new_session=True,  # Ctrl-C reaches the leader alone, which stops the rest.
            )

        def tail() -> str:
            start = max(os.fstat(log.fileno()).st_size - _LOG_TAIL_BYTES, 0)
            return os.pread(log.fileno(), _LOG_TAIL_BYTES, start).decode(errors="replace").strip()

        try:
            yield Fleet("local", [Node(Channel(ours), "127.0.0.1", tail)])
        finally:
            agent.kill()
            agent.wait()
