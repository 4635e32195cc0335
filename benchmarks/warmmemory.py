"""Memory for a server or the page cache to put a save in, which the machine has not handed back.

A virtual machine hands freed memory back to its host after 2 s. Touching it again can triple a
save's work, and how much of it a contender meets would depend on what ran before.
"""

import shutil
import threading
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.harness import Contender, Figures
from ckptbench.units import MIB


def with_warm_cache(
    turns: dict[str, Contender], size_bytes: int, disk: Path
) -> dict[str, Contender]:
    """For turns that write to a folder's disk through the page cache."""
    warm = (size_bytes, lambda: shutil.disk_usage(disk).used)
    return {name: partial(with_warm_memory, turn, *warm) for name, turn in turns.items()}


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
