import os
import pty
import re
import subprocess
import sys
import threading
from contextlib import suppress

from tests.support.command import ONCE, ROOT
from tests.support.proxy import proxied
from tests.support.servers import flags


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


def test_a_save_whose_bytes_have_left_says_what_it_waits_for(cli, s3):
    """The store confirms nothing until the line has been seen."""
    seen = threading.Event()

    def rule(request):
        if request.method == "PUT" and "step-" in request.url:
            seen.wait(60)

    with proxied(s3, rule) as proxy:
        work = ("--workload", "gb", "--size-per-rank", "1MiB", "--ranks", 1, "--strategy", "sync")
        running = cli.start("run", *flags(proxy.target), *work, "--iterations", 1)
        running.wait_for("all 1 MiB has moved; waiting for the store to take and confirm")
        seen.set()
        assert "save 2:" in running.finish().stderr
