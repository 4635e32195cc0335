"""GCS's documented rules, which the emulator lacks, enforced by a proxy in front of it."""

import json
import os
import time
from dataclasses import replace
from urllib.parse import quote

import pytest
from google.oauth2.credentials import Credentials

from ckptbench.planning.cases import Capacity, Planner
from ckptbench.planning.request import parse_request, run_options
from ckptbench.transfer.extents import Extent, PlainMemory
from ckptbench.units import KIB, MIB
from tests.support.proxy import Answer, proxied
from tests.support.servers import contents, flags, store_at, with_options

DATA = os.urandom(70 * 256 * KIB)
JSON = {"Content-Type": "application/json"}


def strict(*, lose=0, knows_delete=True):
    """At most 32 sources, which all must exist, and which go with the compose if it asks."""
    lost = []

    def rule(request):
        if "/compose" not in request.path:
            return None
        body = json.loads(request.body)
        deleting = body.get("deleteSourceObjects")
        if len(body["sourceObjects"]) > 32 or (deleting and not knows_delete):
            return Answer(400)
        answer = request.forward()
        for source in body["sourceObjects"] if deleting and answer.status == 200 else ():
            path = f"/storage/v1/b/tests/o/{quote(source['name'], safe='')}"
            replace(request, method="DELETE", path=path, body=b"", headers={}).forward()
        lost.append(request)
        return Answer(None) if len(lost) <= lose else answer

    return rule


@pytest.mark.parametrize(
    ("rules", "deletes"), [({}, 0), ({"lose": 3}, 0), ({"knows_delete": False}, 72)]
)
def test_compose_deletes_its_sources_where_it_can_even_if_its_answer_is_lost(gcs, rules, deletes):
    with (
        proxied(gcs, strict(**rules)) as proxy,
        store_at(proxy.target, part_size_bytes=256 * KIB) as store,
    ):
        store.write([Extent("file", PlainMemory(memoryview(DATA)), 0, len(DATA))])
        assert store.read_bytes("file") == DATA
    assert contents(gcs) == {"file": len(DATA)}
    assert sum(line.startswith("DELETE") for line in proxy.seen) == deletes


@pytest.mark.parametrize(
    ("workload", "mib"), [("mixed", 8), ("llama3-8b", 16), ("llama3-70b", 128)]
)
def test_parts_grow_with_the_job(workload, mib):
    options = {"target": "gs://bucket", "workload": workload, "ranks": 64, "strategy": "sync"}
    [case] = Planner(parse_request(options, run_options())).plan(Capacity()).cases
    assert case.config.part_size_bytes == mib * MIB


def test_one_thread_renews_the_token_for_all(gcs, monkeypatch):
    def rule(request):
        if request.path == "/token":
            time.sleep(0.2)
            return Answer(200, b'{"access_token": "fresh", "expires_in": 3600}', JSON)
        return None if "fresh" in request.headers["authorization"] else Answer(401)

    with proxied(with_options(gcs, anonymous="false"), rule) as proxy:
        user = Credentials(None, "r", None, f"{proxy.target.endpoint_url}/token", "id", "secret")
        monkeypatch.setattr("google.auth.default", lambda **_: (user, None))
        with store_at(proxy.target, concurrency=16) as store:
            store.connect()
    assert proxy.seen.count("POST /token") == 1 and len(proxy.seen) == 17


@pytest.mark.parametrize(
    ("words", "about"),
    [("This bucket requires appendable objects.", {}), ("Bad", {"storageClass": "RAPID"})],
)
def test_a_rapid_bucket_is_refused_as_one(cli, gcs, words, about):
    def rule(request):
        if request.path.startswith("/upload/"):
            return Answer(400, json.dumps({"error": {"message": words}}).encode(), JSON)
        is_bucket = request.path.rstrip("?") == "/storage/v1/b/tests"
        return Answer(200, json.dumps(about).encode(), JSON) if is_bucket else None

    with proxied(gcs, rule) as proxy:
        [error] = cli("run", *flags(proxy.target), code=2).errors
    assert "is a Rapid (zonal) bucket" in error
