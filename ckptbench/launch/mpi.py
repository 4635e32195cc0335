"""Pass a line from rank 0 to all ranks of an MPI job, whose variables do not name rank 0's host."""

import os
import shutil
import socket
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path

from ckptbench.errors import UsageError

# In a process of its own, since one that has started MPI must not fork.
_BROADCAST = """
import ctypes, sys
text, *paths = sys.argv[1:]
for path in paths:
    try:
        mpi = ctypes.CDLL(path, ctypes.RTLD_GLOBAL)
        world, byte = (ctypes.c_char.in_dll(mpi, f"ompi_mpi_{n}") for n in ("comm_world", "byte"))
        break
    except (OSError, ValueError):
        pass
else:
    sys.exit("its libmpi was not found")
line = ctypes.create_string_buffer(text.encode(), 1024)
mpi.MPI_Init(None, None)
mpi.MPI_Bcast(line, len(line), ctypes.byref(byte), 0, ctypes.byref(world))
mpi.MPI_Finalize()
print(line.value.decode())
"""


def from_first_rank(line: str, env: Mapping[str, str], timeout_s: float) -> str:
    """Give every rank the line of rank 0. All ranks call this, with no space or `=` in a line."""
    try:
        if "OMPI_COMM_WORLD_RANK" in env:
            return _by_open_mpi(line, env, timeout_s)
        return _by_pmi(line, env, timeout_s)
    except (OSError, KeyError, subprocess.SubprocessError) as error:
        raise UsageError(
            f"cannot ask MPI for rank 0's host ({error}); set MASTER_ADDR to it on every rank"
        ) from error


def _by_open_mpi(line: str, env: Mapping[str, str], timeout_s: float) -> str:
    mpirun = shutil.which("mpirun", path=env.get("PATH"))
    homes = [env.get("OPAL_PREFIX"), mpirun and Path(mpirun).resolve().parents[1]]
    libraries = [*(f"{home}/lib/libmpi.so.40" for home in homes if home), "libmpi.so.40"]
    command = [sys.executable, "-I", "-S", "-c", _BROADCAST, line, *libraries]
    done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=timeout_s)
    if done.returncode or not done.stdout.strip():
        raise OSError(" ".join(done.stderr.replace("--", "").split())[:300])
    return done.stdout.split()[-1]


def _by_pmi(line: str, env: Mapping[str, str], timeout_s: float) -> str:
    """Speak version 1 of the process manager's protocol, as MPICH and its kin do."""
    with socket.socket(fileno=os.dup(int(env["PMI_FD"]))) as manager, manager.makefile() as answers:
        manager.settimeout(timeout_s)

        def ask(command: str) -> dict[str, str]:
            manager.sendall(f"cmd={command}\n".encode())
            return dict(word.partition("=")[::2] for word in answers.readline().split())

        ask("init pmi_version=1 pmi_subversion=1")
        entry = f"kvsname={ask('get_my_kvsname')['kvsname']} key=ckptbench"
        if env["PMI_RANK"] == "0":
            ask(f"put {entry} value={line}")
        ask("barrier_in")
        first = ask(f"get {entry}")["value"]
        ask("finalize")
        return first
