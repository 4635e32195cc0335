"""Two hosts on this machine: each has its own network, name, processes and local folder.

A cable joins them and nothing else, so no traffic can leave.
"""

import os
import signal
import subprocess
import sys
from contextlib import ExitStack, contextmanager, suppress

import psutil

from tests.support.command import wait_until
from tests.support.needs import program, root

NAMES = ("alpha", "beta")
ADDRESSES = ("10.77.0.1", "10.77.0.2")
BIN = os.path.dirname(sys.executable)


class Host:
    def __init__(self, name, address, pid, own):
        self.name, self.address, self.pid, self.own = name, address, pid, own
        self.enter = ("nsenter", "-t", str(pid), "--net", "--uts", "--mount", "--pid")

    def sh(self, script):
        subprocess.run([*self.enter, "sh", "-ec", script], check=True, capture_output=True)

    def under(self, folder):
        """What goes before a command, to run it here in that folder."""
        return (*self.enter, f"--wdns={folder}", "env", "-u", "GLOO_SOCKET_IFNAME")

    @contextmanager
    def remote_shell(self, folder):
        """Yield a program that, like ssh, runs a command here from the other host."""
        os.mkfifo(orders := folder / "orders")
        os.mkfifo(status := folder / "status")
        ssh = folder / "remote-shell"
        ssh.write_text(f'#!/bin/sh\nshift; echo "$@" >{orders}; read -r code <{status}; exit $code')
        ssh.chmod(0o755)
        serve = f'sh -c "$(cat {orders})"; echo $? >{status}'
        server = subprocess.Popen([*self.under(folder), "sh", "-c", serve], start_new_session=True)
        try:
            yield ssh
        finally:
            with suppress(ProcessLookupError):
                os.killpg(server.pid, signal.SIGKILL)
            server.wait()


@contextmanager
def two_hosts(folder):
    """`folder/local` is another folder on each. From outside it is the host's `own`."""
    root()
    program("ip")
    (folder / "local").mkdir()
    lines = [f"{address} {name}\n" for name, address in zip(NAMES, ADDRESSES, strict=True)]
    (folder / "hosts").write_text("127.0.0.1 localhost\n" + "".join(lines))
    with ExitStack() as stack:
        hosts = [
            stack.enter_context(_host(folder, *pair)) for pair in zip(NAMES, ADDRESSES, strict=True)
        ]
        ends = [["name", "eth0", "netns", str(host.pid)] for host in hosts]
        subprocess.run(
            ["ip", "link", "add", *ends[0], "type", "veth", "peer", *ends[1]], check=True
        )
        for host in hosts:
            host.sh(
                f"ip addr add {host.address}/24 dev eth0; ip link set eth0 up; ip link set lo up"
            )
        yield hosts


@contextmanager
def _host(folder, name, address):
    (own := folder / name).mkdir()
    spaces = ("--net", "--uts", "--mount", "--pid", "--mount-proc", "--kill-child")
    # Its first process reaps orphans, and ends with the tests, whose pipe it reads.
    holder = subprocess.Popen(["unshare", *spaces, "sh", "-c", "cat; true"], stdin=subprocess.PIPE)
    try:
        [first] = wait_until(psutil.Process(holder.pid).children)
        wait_until(first.children)
        host = Host(name, address, first.pid, own)
        host.sh(
            f"hostname {name}; mount --bind {own} {folder}/local; "
            f"mount --bind {folder}/hosts /etc/hosts"
        )
        yield host
    finally:
        holder.communicate()
