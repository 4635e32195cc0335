"""Memory for a server to put a save in, which the machine has not yet handed back to its host.

A virtual machine hands freed memory back after 2 s. Touching it again can triple a server's
work, and how much of it a client meets would depend on what ran before.
"""

import threading
from collections.abc import Callable

import numpy as np

from benchmarks.harness import Contender, Figures
from ckptbench.units import MIB


def with_warm_memory(turn: Contender, size_bytes: int, count_bytes: Callable[[], int]) -> Figures:
    """Hold touched memory, and free it once the count shows that the turn's save has begun."""
    held, over, before = [np.ones(size_bytes, np.uint8)], threading.Event(), count_bytes()

    def watch() -> None:
        while not over.wait(0.01) and count_bytes() - before < 8 * MIB:
            pass
        held.clear()

    (watcher := threading.Thread(target=watch)).start()
    try:
        return turn()
    finally:
        over.set()
        watcher.join()
