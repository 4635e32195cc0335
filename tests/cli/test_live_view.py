import os
import pty
import re
import subprocess
import sys
from contextlib import suppress

from tests.support.command import ONCE, ROOT


def test_the_first_save_shows_its_bytes_rate_time_left_and_slowest_rank(tmp_path):
    work = ("--workload", "gb", "--size-per-rank", "3MB", "--part-size", "64KiB", "--device", "cpu")
    slow = (
        "--strategy",
        "async-process",
        "--inject",
        "slow:rank=1,rate=1MB/s",
        "--concurrency",
        "1",
    )
    screen, terminal = pty.openpty()
    running = subprocess.Popen(
        [sys.executable, "-m", "ckptbench", "run", *work, *slow, *ONCE],
        cwd=tmp_path,
        env=os.environ | {"TERM": "xterm", "COLUMNS": "100", "PYTHONPATH": str(ROOT)},
        stdout=terminal,
        stderr=terminal,
    )
    os.close(terminal)
    shown = b""
    with suppress(OSError), open(screen, "rb", 0) as reader:
        while more := reader.read(65536):
            shown += more
    assert running.wait() == 0
    for phase in ("saving", "loading"):
        line = rf"{phase} step 1: \S+ MiB of 5.72 MiB, \S+ MB/s, \d+ s left, rank 1 is slowest"
        assert re.search(line, shown.decode())
