"""Memory for a server or the page cache to put a save in, which the machine has not handed back.

A virtual machine hands freed memory back to its host after 2 s. Touching it again can triple a
save's work, and how much of it a contender meets would depend on what ran before.
"""

import mmap
import shutil
import threading
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.harness import Contender, Figures
from ckptbench.planning.adapting import MOST_TRIALS
from ckptbench.units import GIB, MIB

IN_MEMORY = Path("/dev/shm")
_HUGE_PAGE_BYTES = 2 * MIB
_SURPLUS = 1.25
"""Other processes take some of what is freed."""


def bytes_with_a_search(checkpoint_bytes: int) -> int:
    """Estimate what four saves and the search for a concurrency write. A trial is short."""
    return 4 * checkpoint_bytes + min(MOST_TRIALS * checkpoint_bytes, 7 * GIB)


def with_warm_cache(
    turns: dict[str, Contender], size_bytes: int, disk: Path
) -> dict[str, Contender]:
    """For turns that write to a folder's disk through the page cache."""
    return {name: partial(with_warm_memory, turn, size_bytes, disk) for name, turn in turns.items()}


def with_warm_memory(turn: Contender, size_bytes: int, disk: Path = IN_MEMORY) -> Figures:
    """Hold touched memory for all that the turn writes, and free it as fast as the disk fills."""
    over = threading.Event()
    with mmap.mmap(-1, int(_SURPLUS * size_bytes), flags=mmap.MAP_PRIVATE) as held:
        held.madvise(mmap.MADV_HUGEPAGE)
        np.frombuffer(held, np.uint8)[:: mmap.PAGESIZE] = 1
        (watcher := threading.Thread(target=_free_in_step, args=(held, disk, over))).start()
        try:
            return turn()
        finally:
            over.set()
            watcher.join()


def _free_in_step(held: mmap.mmap, disk: Path, over: threading.Event) -> None:
    used_bytes, written_bytes, freed_bytes = shutil.disk_usage(disk).used, 0, 0
    while not over.wait(0.005):
        before_bytes, used_bytes = used_bytes, shutil.disk_usage(disk).used
        written_bytes += max(used_bytes - before_bytes, 0)
        while freed_bytes < min(_SURPLUS * written_bytes, len(held)):
            held.madvise(mmap.MADV_DONTNEED, freed_bytes, _HUGE_PAGE_BYTES)
            freed_bytes += _HUGE_PAGE_BYTES
