"""Wait until killed ranks have released their GPUs, or a restart would run out of memory."""

import shutil
import subprocess
import time
from collections.abc import Collection
from contextlib import suppress

_QUERY = ("--query-compute-apps=pid", "--format=csv,noheader")


def await_release(pids: Collection[int], deadline_s: float) -> bool:
    """The driver may free a process's memory some time after that process has ended."""
    program = shutil.which("nvidia-smi")
    while program and not _holders(program).isdisjoint(pids):
        if time.monotonic() > deadline_s:
            return False
        time.sleep(0.2)
    return True


def _holders(program: str) -> set[int]:
    with suppress(OSError, subprocess.TimeoutExpired):
        done = subprocess.run([program, *_QUERY], capture_output=True, text=True, timeout=60)
        return {int(word) for word in done.stdout.split() if word.isdecimal()}
    return set()
