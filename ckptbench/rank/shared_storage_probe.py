"""A rank's part in the proof of shared storage. Only each host's first rank touches it."""

import socket
import time
from collections.abc import Callable

import msgspec

from ckptbench.errors import MissingError, StorageError, UsageError
from ckptbench.launch.assignment import HostFinding, Probe
from ckptbench.launch.link import Link
from ckptbench.planning.secrets import rewritten
from ckptbench.rank.engines.group import RankGroup
from ckptbench.transfer.store import open_store

# An NFS client may take a moment to see what another has just made.
_VISIBLE_WITHIN_S = 3


def main(link: Link, payload: bytes) -> None:
    probe = msgspec.json.decode(payload, type=Probe)
    probe.folder = rewritten(probe.folder, link.secrets.reveal)
    with link.starting("meeting the other ranks"):
        group = RankGroup.join(link.listen_fd)
    host, hosts = probe.hosts[group.rank], max(probe.hosts) + 1
    first = probe.hosts.index(host) == group.rank
    problem: str | None = None

    def attempt(call: Callable[[], object]) -> None:
        nonlocal problem
        deadline = time.monotonic() + _VISIBLE_WITHIN_S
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
        with open_store(probe.folder, probe.settings, link.meter) as store:
            store.backend.size(probe.key)
            if probe.exchange:
                store.backend.publish(f".probe-{host}", memoryview(probe.exchange.encode()))

    def fetch() -> None:
        with open_store(probe.folder, probe.settings, link.meter) as store:
            key = f".probe-{(host + 1) % hosts}"
            if store.read_bytes(key).decode(errors="replace") != probe.exchange:
                raise StorageError("a file came back with other bytes")
            store.backend.delete([key])

    attempt(offer)
    if not group.any(bool(problem)) and probe.exchange:
        attempt(fetch)
    own = HostFinding(host, socket.gethostname(), problem) if first else None
    findings = group.gather(own, HostFinding | None)
    if findings:
        link.report([finding for finding in findings if finding])
    group.leave()
