"""Wide stores: requests spread over endpoints and addresses, and a slow one is named."""

import socket
from contextlib import ExitStack
from urllib.parse import urlsplit

import pytest
from msgspec import structs

from ckptbench.runner.sandbox import free_port
from ckptbench.transfer.extents import Extent, PlainMemory
from tests.support.command import ONCE
from tests.support.link import behind_link
from tests.support.proxy import Answer, proxied
from tests.support.servers import contents, flags, store_at, with_options

FILES = [Extent(str(number), PlainMemory(memoryview(b"data")), 0, 4) for number in range(64)]


def through(target, *others):
    urls = ",".join(each.endpoint_url for each in others)
    return with_options(structs.replace(target, endpoint_url=None), endpoint_urls=urls)


@pytest.mark.parametrize("client", ["boto3", "obstore"])
def test_a_slow_endpoint_is_named_with_its_figures(cli, s3, client):
    work = ("--workload", "mb", "--size-per-rank", "8MiB", "--ranks", 1, "--concurrency", 4)
    with behind_link(s3) as fast, behind_link(s3, delay_s=0.04) as slow:
        options = (*flags(through(s3, fast, slow)), *work, "--strategy", "sync", "--client", client)
        [case] = cli("run", *options, "--iterations", 3, "--warmup", 0, "--json").json["cases"]
    names = [urlsplit(each.endpoint_url).netloc for each in (fast, slow)]
    assert {use["endpoint"] for use in case["endpoints"]} == set(names)
    said = " ".join(w["message"] for w in case["warnings"] if w["code"] == "slow-endpoint")
    assert names[1] in said and names[0] not in said


def test_the_others_take_over_from_a_dead_endpoint(s3):
    dead = structs.replace(s3, endpoint_url=f"http://127.0.0.1:{free_port()}")
    with store_at(through(s3, s3, dead), concurrency=4) as store:
        store.write(FILES)
        assert 1 <= store.meter.take().retries <= 8
    assert len(contents(s3)) == len(FILES)


def test_an_endpoint_of_another_store_is_refused_before_the_start(cli, s3):
    with proxied(s3, lambda request: Answer(404) if request.method == "HEAD" else None) as other:
        options = (*flags(through(s3, s3, other.target)), *ONCE, "--strategy", "sync")
        [error] = cli("run", *options, code=2).errors
    assert contents(s3) == {} and other.target.endpoint_url in error


def test_connections_spread_over_the_addresses_of_a_name(s3, monkeypatch):
    real, port = socket.getaddrinfo, free_port()
    addresses = ["127.0.0.2", "127.0.0.3", "127.0.0.4"]

    def resolve(name, *more, **options):
        names = addresses if name == "wide.test" else [name]
        return [found for each in names for found in real(each, *more, **options)]

    monkeypatch.setattr(socket, "getaddrinfo", resolve)
    monkeypatch.setenv("no_proxy", "*")
    with ExitStack() as stack:
        for address in addresses[:2]:  # The third refuses connections.
            stack.enter_context(behind_link(s3, listen=(address, port), delay_s=0.02))
        wide = structs.replace(s3, endpoint_url=f"http://wide.test:{port}")
        with store_at(wide, concurrency=8) as store:
            store.write(FILES)
            tally = store.meter.take()
    assert {use.endpoint for use in tally.endpoints} == {f"{a}:{port}" for a in addresses[:2]}
    assert sum(use.count for use in tally.endpoints) == len(FILES) and not tally.retries
