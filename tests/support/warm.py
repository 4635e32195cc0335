"""Start commands as forks of a process that has imported everything, which saves seconds each.

A command is still a process of its own, with its own folder, variables, output and signals. Its
agents are forks too. Tests that need a wrapper start the command the usual way.
"""

import atexit
import ctypes
import functools
import gc
import importlib
import json
import os
import pkgutil
import resource
import runpy
import select
import signal
import socket
import subprocess
import sys
import tempfile
import traceback
from contextlib import suppress

# A limit that nothing here reaches. All descendants inherit its value, which so marks a family.
TAG_LIMIT = resource.RLIMIT_RTTIME
_PIDFD_OPEN = 434  # Conda's Python lacks `os.pidfd_open`.
PRELOADED = (
    "ckptbench.commands.verify.coordinator",
    "ckptbench.commands.measuring",
    "ckptbench.commands.drill.coordinator",
    "ckptbench.commands.restore.coordinator",
    "ckptbench.commands.run.coordinator",
    "ckptbench.backends.gcs.backend",
    "ckptbench.backends.s3.backend",
    "ckptbench.rank.engines.dcp.engine",
    "ckptbench.rank.follower",
    "ckptbench.rank.drill",
    "ckptbench.rank.loop",
    "torch._dynamo",
)


class Forked:
    """As much of `Popen` as is used here, for a process that is forked."""

    returncode = None

    def __init__(self, pid, read_status):
        self.pid, self._read_status = pid, read_status

    def poll(self):
        return self._ended(0)

    def wait(self, timeout=None):
        if self._ended(timeout) is None:
            raise subprocess.TimeoutExpired(str(self.pid), timeout)
        return self.returncode

    def send_signal(self, number):
        if self.poll() is None:
            with suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self.send_signal(signal.SIGKILL)

    def _ended(self, timeout):
        if self.returncode is None:
            self.returncode = self._read_status(timeout)
        return self.returncode


def start(module, arguments, folder, env, outputs, tag, host_pid):
    """Like `python -m module`, in the namespaces of `host_pid` if there is one."""
    ours, theirs = socket.socketpair()
    with theirs:
        order = json.dumps([module, arguments, str(folder), env, tag, host_pid]).encode()
        socket.send_fds(_server(), [order], [theirs.fileno(), *(f.fileno() for f in outputs)])

    def read(timeout=None):
        ready = select.select([ours], [], [], timeout)[0]
        return int(ours.recv(16, socket.MSG_WAITALL)) if ready else None

    return Forked(read(), read)


@functools.cache
def _server():
    from ckptbench.launch.local import ONE_THREAD
    from tests.support.command import ROOT

    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    with theirs:
        command = [sys.executable, "-c", f"import {__name__} as warm; warm.serve()"]
        env = os.environ | ONE_THREAD | {"PYTHONPATH": str(ROOT)}
        server = subprocess.Popen(command, stdin=theirs, env=env, start_new_session=True)
    atexit.register(lambda: (ours.close(), server.wait()))
    return ours


def remember_boto_models():
    """Each client would parse megabytes of JSON again."""
    from botocore.loaders import JSONFileLoader

    load = functools.cache(functools.partial(JSONFileLoader.load_file, JSONFileLoader()))
    JSONFileLoader.load_file = lambda _, path: load(path)


def preload():
    from ckptbench.app import COMMANDS

    for name in (*COMMANDS.values(), *PRELOADED):
        with suppress(ImportError):  # A machine may lack a cloud's SDK.
            importlib.import_module(name)


def serve():
    preload()
    from ckptbench.launch.local import AgentProcess

    with suppress(ImportError):
        remember_boto_models()
        importlib.import_module("boto3").client("s3")
    AgentProcess._start = staticmethod(_fork_agent)
    sys.path.remove("")
    gc.collect()
    gc.freeze()
    orders, running = socket.socket(fileno=os.dup(0)), {}
    while True:
        for ready in select.select([orders, *running], [], [])[0]:
            if ready is not orders:
                pid, answer = running.pop(ready)
                with suppress(OSError):
                    os.write(answer, b"%16d" % os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
                os.close(ready)
                os.close(answer)
                continue
            order, fds, _, _ = socket.recv_fds(orders, 1 << 20, 3)
            if not order:
                os._exit(0)
            pid = _fork(functools.partial(_command, *json.loads(order)), *fds[1:])
            os.write(fds[0], b"%16d" % pid)
            running[ctypes.CDLL(None).syscall(_PIDFD_OPEN, pid, 0)] = pid, fds[0]
            for fd in fds[1:]:
                os.close(fd)


def _command(module, arguments, folder, env, tag, host_pid):
    resource.setrlimit(TAG_LIMIT, (tag, -1))
    if host_pid:
        _enter(host_pid)
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(env)
    tempfile.tempdir = None
    sys.argv[:], sys.path[:0] = [module, *arguments], [folder, *env["PYTHONPATH"].split(":")]
    runpy.run_module(module, run_name="__main__")


def _enter(host_pid):
    """As `nsenter` does. Only a child is in the new namespace of process ids."""
    spaces = [
        os.open(f"/proc/{host_pid}/ns/{n}", os.O_RDONLY) for n in ("net", "uts", "pid", "mnt")
    ]
    assert not any(ctypes.CDLL(None).setns(fd, 0) for fd in spaces)
    if pid := os.fork():
        os._exit(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))


def _fork_agent(entry, argument, fds, env, log):
    from ckptbench import host

    def agent(parent=os.getpid()):  # noqa: B008
        os.setsid()
        os.environ.update(env)
        host.die_with_parent(parent)
        pkgutil.resolve_name(entry)(argument)

    def read_status(timeout):
        done, status = os.waitpid(pid, os.WNOHANG if timeout == 0 else 0)
        return os.waitstatus_to_exitcode(status) if done else None

    pid = _fork(agent, log.fileno(), log.fileno(), fds)
    return Forked(pid, read_status)


def _fork(call, out, err, kept=()):
    if pid := os.fork():
        return pid
    code = 1
    try:
        gc.freeze()
        for number in (signal.SIGTERM, signal.SIGHUP):
            signal.signal(number, signal.SIG_DFL)
        nothing = os.open(os.devnull, os.O_RDWR)
        os.dup2(out, 1)
        os.dup2(err, 2)
        # Their numbers stay taken, as objects of the parent's still hold them.
        for fd in set(map(int, os.listdir("/proc/self/fd"))) - {1, 2, nothing, *kept}:
            os.dup2(nothing, fd, inheritable=fd == 0)
        call()
        code = 0
    except SystemExit as done:
        code = done.code or 0
    except BaseException:
        traceback.print_exc()
    finally:
        with suppress(OSError, ValueError):
            sys.stdout.flush()
            sys.stderr.flush()
        os._exit(code)
