"""Memory for a server to put an upload in, which the machine has not yet handed back to its host.

A virtual machine hands freed memory back after 2 s. Touching it again costs the server up to
three times its own work, and how much of it a client meets depends on what ran before.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import psutil

from ckptbench.units import MIB


@contextmanager
def freed_at_upload(size_bytes: int) -> Iterator[None]:
    """Hold touched memory, and free it once an upload has begun over loopback."""
    held, over, before = [np.ones(size_bytes, np.uint8)], threading.Event(), _sent_bytes()

    def watch() -> None:
        while not over.wait(0.01) and _sent_bytes() - before < 16 * MIB:
            pass
        held.clear()

    (watcher := threading.Thread(target=watch)).start()
    try:
        yield
    finally:
        over.set()
        watcher.join()


def _sent_bytes() -> int:
    return int(psutil.net_io_counters(pernic=True)["lo"].bytes_sent)
