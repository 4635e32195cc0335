"""A run rides an outage out, with every client, and the budgets judge it."""

import os
import threading
import time

import pytest
from msgspec import structs

from ckptbench.transfer.extents import Extent, PlainMemory
from ckptbench.units import MIB
from tests.support.command import TINY, wait_until
from tests.support.needs import thorough
from tests.support.outage import Cable
from tests.support.proxy import Answer, proxied
from tests.support.servers import (
    contents,
    flags,
    open_uploads,
    store_at,
    through_fsspec,
    with_options,
)

LARGE = ("--size-per-rank", "11MiB", "--part-size", "5MiB", "--ranks", 1)


@pytest.mark.parametrize(
    ("client", "stack"),
    [
        ("boto3", ()),
        ("obstore", ()),
        ("google", ()),
        thorough("s3torchconnector", ()),
        thorough("fsspec", ()),
        thorough("boto3", ("--strategy", "async-process")),
        thorough("obstore", ("--engine", "torch")),
        thorough("s3torchconnector", ("--engine", "dcp")),
    ],
    ids=str,
)
def test_an_outage_of_15_seconds_is_ridden_out_and_reported(cli, s3, gcs, client, stack):
    store = gcs if client == "google" else s3
    with Cable(store, rate=40e6) as cable:
        place = flags(through_fsspec(cable.target) if client == "fsspec" else cable.target)
        chosen = () if client == "fsspec" else ("--client", client)
        stack = stack if "--strategy" in stack else (*stack, "--strategy", "sync")
        schedule = ("--duration", "8s", "--allow-leftovers", "-o", "r.json", "--json")
        running = cli.start("run", *place, *chosen, *TINY[:2], *LARGE, *stack, *schedule)
        running.wait_for("save 2:")
        time.sleep(0.1)
        cable.cut()
        time.sleep(15)
        cable.mend()
        [case] = running.finish().json["cases"]
    assert case["outages"] and "outage" in {warning["code"] for warning in case["warnings"]}
    assert "the store fails its requests" in running.stderr and contents(store) == {}
    cli("gate", "r.json", "--budget", "outage_s<=2s", code=1)
    assert "The store had" in cli("gate", "r.json", "--budget", "outage_s<=5min").stdout


@pytest.mark.parametrize(
    ("status", "starts_at", "client"),
    [
        (503, "step-000002", "boto3"),
        (522, "step-000002", "boto3"),
        (502, "?delete", "boto3"),
        thorough(502, "step-000002", "fsspec"),
    ],
)
def test_a_gateway_with_no_server_is_an_outage(cli, s3, status, starts_at, client):
    """The last delete is the coordinator's, when no rank is left to notice."""
    began, lasts_s = [], 25 if client == "fsspec" else 4

    def rule(request):
        if not began and starts_at in request.url and (status != 502 or seen_a_save(request)):
            began.append(time.monotonic())
        return Answer(status) if began and time.monotonic() < began[0] + lasts_s else None

    def seen_a_save(request):
        return b"step-" in request.body or "step-" in request.url

    with proxied(s3, rule) as proxy:
        place = flags(through_fsspec(proxy.target) if client == "fsspec" else proxy.target)
        cli("run", *place, *TINY, "--strategy", "sync", "--iterations", 2, "-o", "r.json")
    assert "The store had" in cli("gate", "r.json", "--budget", "outage_s<=1s", code=1).stdout
    assert contents(s3) == {}


def test_an_outage_that_outlasts_the_hang_timeout_names_the_store(cli, s3):
    with Cable(s3) as cable:
        options = (*flags(cable.target), *TINY, "--strategy", "sync", "--hang-timeout", 4)
        running = cli.start("run", *options, "--duration", "1h")
        running.wait_for("save 2:")
    assert "(--hang-timeout)" in running.finish(3).errors[0] and "the store" in running.errors[0]


@pytest.mark.parametrize("when", ["before", "during"])
def test_obstore_finishes_its_uploads_at_the_endpoint_that_lives(s3, when):
    data = os.urandom(16 * MIB)
    files = [Extent(str(n), PlainMemory(memoryview(data)), 0, len(data)) for n in range(4)]
    with Cable(s3, rate=10e6) as doomed:
        urls = f"{s3.endpoint_url},{doomed.target.endpoint_url}"
        wide = with_options(structs.replace(s3, endpoint_url=None), endpoint_urls=urls)
        settings = {"backend": "s3", "client": "obstore", "part_size_bytes": 5 * MIB}
        with store_at(wide, **settings) as store:
            if when == "before":
                doomed.cut()
            else:
                threading.Thread(
                    target=lambda: wait_until(lambda: contents(s3)) and doomed.cut()
                ).start()
            store.write(files)
            assert store.meter.take().retries
    assert contents(s3) == {str(n): len(data) for n in range(4)} and open_uploads(s3) == []
