"""A rank's part in the proof of shared storage. Only each host's first rank touches it."""

import socket
import time
from collections.abc import Callable

import msgspec

from ckptbench.backends.registry import open_store
from ckptbench.errors import MissingError, StorageError, UsageError
from ckptbench.launch.link import Link
from ckptbench.measure.group import Group
from ckptbench.measure.probe import Probe, Sight

# An NFS client may take a moment to see what another has just made.
_PATIENCE_S = 3


def main(link: Link, payload: bytes) -> None:
    probe, group = msgspec.json.decode(payload, type=Probe), Group.join(link)
    host, hosts = probe.hosts[group.rank], max(probe.hosts) + 1
    first = probe.hosts.index(host) == group.rank
    problem: str | None = None

    def attempt(call: Callable[[], object]) -> None:
        nonlocal problem
        deadline = time.monotonic() + _PATIENCE_S
        while first and not problem:
            try:
                with link.working("probing the target"):
                    call()
                return
            except (StorageError, UsageError) as error:
                if not isinstance(error, MissingError):
                    problem = str(error)
                elif time.monotonic() > deadline:
                    problem = "a file that one sees, the other does not"
                link.rest(0.2)

    def offer() -> None:
        with open_store(probe.folder, probe.config, link.meter) as store:
            store.backend.size(probe.key)
            if probe.exchange:
                store.backend.publish(f".probe-{host}", memoryview(probe.exchange.encode()))

    def fetch() -> None:
        with open_store(probe.folder, probe.config, link.meter) as store:
            key = f".probe-{(host + 1) % hosts}"
            if store.read_bytes(key).decode(errors="replace") != probe.exchange:
                raise StorageError("a file came back with other bytes")
            store.backend.delete([key])

    attempt(offer)
    if group.from_first(not any(group.gather(problem))) and probe.exchange:
        attempt(fetch)
    sights = group.gather(Sight(host, socket.gethostname(), problem) if first else None)
    if sights:
        link.report([sight for sight in sights if sight])
    group.barrier()
