"""An S3 store on the first of two hosts, which each host reaches over a link of its own."""

import subprocess
import sys
from contextlib import ExitStack, contextmanager

import msgspec

from ckptbench.planning.targets import Target
from tests.support import servers
from tests.support.command import ROOT
from tests.support.link import behind_link

OWN_LINK = ("127.0.0.1", 9000)


@contextmanager
def store_behind_links(hosts, store_rate, host_rate):
    """Yields the target, which has the same address on both hosts."""
    with ExitStack() as stack:

        def start(host, *arguments):
            command = [*host.under(ROOT), sys.executable, "-m", __name__, *map(str, arguments)]
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
            return stack.enter_context(subprocess.Popen(command, **pipes)).stdout.readline()

        store = start(hosts[0], "store", store_rate, hosts[0].address)
        _, target = (start(host, "link", host_rate, store) for host in hosts)
        yield msgspec.json.decode(target, type=Target)


def serve(role, rate, where):
    with ExitStack() as stack:
        if role == "store":
            target, listen = stack.enter_context(servers.s3()), (where, 0)
        else:
            target, listen = msgspec.json.decode(where, type=Target), OWN_LINK
        target = stack.enter_context(behind_link(target, listen, rate=float(rate)))
        print(msgspec.json.encode(target).decode(), flush=True)
        sys.stdin.read()


if __name__ == "__main__":
    serve(*sys.argv[1:])
