"""The parent of a drilled job. All that the job starts stays below it, and ends with the drill.

It gets the job's command. Its standard input is a socket, on which it reports the job's exit code.
"""

import os
import subprocess
import sys
import threading
import time
from contextlib import suppress

import psutil

from ckptbench import host

_NOT_STARTED = 127


def main(command: list[str]) -> None:
    host.adopt_orphans()
    try:
        # In a group of its own, since a script's `kill 0` must not end the keeper.
        job = subprocess.Popen(command, stdin=subprocess.DEVNULL, process_group=0)
    except OSError as error:
        print(f"cannot run {command[0]}: {error.strerror}")
        os.write(0, b"%d\n" % _NOT_STARTED)
        return
    reaper = threading.Thread(target=_reap, args=(job.pid,))
    reaper.start()
    with suppress(OSError):
        os.read(0, 1)  # It returns when the drill is done with the job, or is killed itself.
    while reaper.is_alive():
        for process in psutil.Process().children(recursive=True):
            with suppress(psutil.Error):
                process.kill()
        time.sleep(0.005)


def _reap(job_pid: int) -> None:
    with suppress(ChildProcessError):
        while True:
            pid, status = os.wait()
            if pid == job_pid:
                with suppress(OSError):
                    os.write(0, b"%d\n" % os.waitstatus_to_exitcode(status))


if __name__ == "__main__":
    main(sys.argv[1:])
