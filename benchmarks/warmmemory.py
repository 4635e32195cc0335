"""Memory for a server or the page cache to put a save in, which the machine has not handed back.

A virtual machine hands freed memory back to its host after 2 s. Touching it again can triple a
save's work, and how much of it a contender meets would depend on what ran before.
"""

import mmap
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.harness import Contender, Figures
from ckptbench.planning.adapting import MOST_TRIALS
from ckptbench.units import GIB, MIB

IN_MEMORY = Path("/dev/shm")
_HUGE_PAGE_BYTES = 2 * MIB
_SPARE_BYTES = 2 * GIB
"""The client and the server take some memory for themselves."""
_MADV_COLD = 20


def bytes_with_a_search(checkpoint_bytes: int) -> int:
    """Estimate what four saves and the search for a concurrency write. A trial is short."""
    return 4 * checkpoint_bytes + min(MOST_TRIALS * checkpoint_bytes, 7 * GIB)


def with_warm_cache(turns: dict[str, Contender], size_bytes: int) -> dict[str, Contender]:
    """For turns that write to a disk through the page cache."""
    return {name: partial(with_warm_memory, turn, size_bytes) for name, turn in turns.items()}


def with_warm_memory(turn: Contender, size_bytes: int) -> Figures:
    """Touch memory for all that the turn writes, and free all but one page of each huge page.

    Linux hands back only whole huge pages, and it allocates from the smaller free blocks first.
    """
    with mmap.mmap(-1, size_bytes + _SPARE_BYTES, flags=mmap.MAP_PRIVATE) as held:
        held.madvise(mmap.MADV_HUGEPAGE)
        np.frombuffer(held, np.uint8)[:: mmap.PAGESIZE] = 1
        held.madvise(mmap.MADV_NOHUGEPAGE)
        for start in range(0, len(held), _HUGE_PAGE_BYTES):
            held.madvise(_MADV_COLD, start, mmap.PAGESIZE)  # It splits the huge page at once.
            held.madvise(
                mmap.MADV_DONTNEED, start + mmap.PAGESIZE, _HUGE_PAGE_BYTES - mmap.PAGESIZE
            )
        return turn()
