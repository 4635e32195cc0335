"""The parent of a drilled job. All that the job starts stays below it, and ends with the drill.

It gets the job's command. Its standard input is a socket, on which it sends the descriptor for the
job's system calls, if it can get one, and later the job's exit code.
"""

import os
import socket
import subprocess
import sys
import threading
import time
from contextlib import suppress

import psutil

from ckptbench import host
from ckptbench.commands.drill.job.hosts.syscalls import install_filter

_NOT_STARTED = 127
_SRUN_S = 60.0


def main(command: list[str]) -> None:
    host.adopt_orphans()
    _hand_over_the_filter()
    try:
        # In a group of its own, since a script's `kill 0` must not end the subreaper.
        job = subprocess.Popen(command, stdin=subprocess.DEVNULL, process_group=0, close_fds=False)
    except OSError as error:
        print(f"cannot run {command[0]}: {error.strerror}", flush=True)
        os.write(0, b"%d\n" % _NOT_STARTED)
        return
    reaper = threading.Thread(target=_reap, args=(job.pid,))
    reaper.start()
    with suppress(OSError):
        os.read(0, 1)  # It returns when the drill is done with the job, or is killed itself.
    _end_srun()
    while reaper.is_alive():
        for process in psutil.Process().children(recursive=True):
            with suppress(psutil.Error):
                process.kill()
        time.sleep(0.005)


def _end_srun() -> None:
    """Let srun give its allocation back. If it were killed, that would hold the nodes for ever."""
    sruns = []
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            if process.name() == "srun":
                process.terminate()
                process.resume()
                sruns.append(process)
    deadline_s = time.monotonic() + _SRUN_S
    while time.monotonic() < deadline_s and not all(host.is_ending(each.pid) for each in sruns):
        time.sleep(0.02)


def _hand_over_the_filter() -> None:
    descriptor = install_filter()
    with socket.socket(fileno=os.dup(0)) as to_drill:
        socket.send_fds(to_drill, [b"."], [] if descriptor is None else [descriptor])
    if descriptor is not None:
        os.close(descriptor)


def _reap(job_pid: int) -> None:
    with suppress(ChildProcessError):
        while True:
            pid, status = os.wait()
            if pid == job_pid:
                with suppress(OSError):
                    os.write(0, b"%d\n" % os.waitstatus_to_exitcode(status))


if __name__ == "__main__":
    main(sys.argv[1:])
