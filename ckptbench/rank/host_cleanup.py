"""Remove what a case's ranks leave on a host: processes, temporary folders and semaphores."""

import glob
import multiprocessing
import os
import shutil
import subprocess
import tempfile
from contextlib import suppress
from pathlib import Path

import msgspec

from ckptbench.checkpoints.marker import MARKER, RUN_PREFIX, Marker

# Reads process groups until its input closes, which it does only if the agent is killed.
_CLEAN_UP_SCRIPT = """
while read -r group; do groups="$groups -$group"; done
semaphores=$1; shift
kill -s KILL -- $groups; sleep 0.3; rm -rf -- "$@" "$semaphores"*
"""


class HostCleanup:
    """Cleans up after one case's ranks, through a shell of its own if the agent is killed.

    Each folder has a marker, so that `clean` finds it even if that shell is killed too.
    """

    def __init__(self, staging: str) -> None:
        self._temporary = tempfile.mkdtemp(prefix=f"{RUN_PREFIX}tmp-")
        self._folders = [self._temporary, staging] if staging else [self._temporary]
        self._semaphores = f"/dev/shm/sem.{os.path.basename(self._temporary)}-"
        self._shell = subprocess.Popen(
            ["sh", "-c", _CLEAN_UP_SCRIPT, "sh", self._semaphores, *self._folders],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            cwd="/",
            bufsize=0,
            start_new_session=True,
        )
        for folder in map(Path, self._folders):
            with suppress(OSError):  # A rank meets the same error, and reports it.
                folder.mkdir(parents=True, exist_ok=True)
                marker = Marker.ours(folder.name.removeprefix(RUN_PREFIX), keep=False)
                (folder / MARKER).write_bytes(msgspec.json.encode(marker))

    def add_rank(self, pid: int) -> None:
        assert self._shell.stdin
        with suppress(BrokenPipeError):
            self._shell.stdin.write(b"%d\n" % pid)

    def enter_rank(self) -> None:
        """Have this new rank and its helpers put all that is temporary where it gets removed."""
        assert self._shell.stdin
        self._shell.stdin.close()
        os.environ["TMPDIR"] = tempfile.tempdir = self._temporary
        settings = vars(multiprocessing.current_process())["_config"]
        settings["semprefix"] = f"/{os.path.basename(self._temporary)}"

    def clean_up(self) -> None:
        """Remove the folders and semaphores, once the ranks have ended."""
        self._shell.kill()
        self._shell.communicate()
        for folder in self._folders:
            shutil.rmtree(folder, ignore_errors=True)
        for semaphore in glob.glob(f"{self._semaphores}*"):
            Path(semaphore).unlink(missing_ok=True)
