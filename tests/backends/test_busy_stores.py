"""Stores that throttle, freeze or die."""

import threading
import time

import pytest

from ckptbench.errors import ThrottledError
from tests.support.command import ONCE, TINY
from tests.support.needs import thorough
from tests.support.proxy import Answer, proxied, s3_error
from tests.support.servers import flags, store_at

ONE = (*TINY, *ONCE, "--strategy", "sync", "--json")


def busy_for(seconds, starts=lambda request: "step-" in request.url):
    began = []

    def rule(request):
        if not began and starts(request):
            began.append(time.monotonic())
        busy = began and time.monotonic() < began[0] + seconds
        return s3_error(503, "SlowDown") if busy else None

    return rule


@pytest.mark.parametrize(
    ("name", "seconds", "timeout_s"),
    [("s3", 4, 6), ("gcs", 1, 6), thorough("s3", 60, 300), thorough("gcs", 60, 300)],
)
def test_a_busy_store_is_waited_for_and_the_time_is_reported(
    cli, request, name, seconds, timeout_s
):
    with proxied(request.getfixturevalue(name), busy_for(seconds)) as proxy:
        [case] = cli("run", *flags(proxy.target), *ONE, "--hang-timeout", timeout_s).json["cases"]
    assert case["loads"][0]["verified"] and "throttled" in {w["code"] for w in case["warnings"]}
    assert 0.9 * seconds < case["summary"]["throttled_s"] <= case["saves"][0]["save_s"]


def test_the_waits_end_with_the_hang_timeout_and_not_with_a_count(s3):
    with (
        proxied(s3, busy_for(999, bool)) as proxy,
        store_at(proxy.target, hang_timeout_s=1) as store,
        pytest.raises(ThrottledError, match="stayed busy for 1"),
    ):
        store.backend.failures = 1
        store.backend.put("file", memoryview(b"x"))


def test_a_store_that_is_busy_from_the_start_gets_a_notice(cli, s3):
    with proxied(s3, busy_for(3, bool)) as proxy:
        assert "too busy; waiting" in cli("run", *flags(proxy.target), *ONE).stderr


def test_no_two_connections_ask_for_the_same_key(s3):
    with proxied(s3) as proxy, store_at(proxy.target, concurrency=8) as store:
        store.connect()
    assert len(set(proxy.seen)) == 8


class Freezer:
    def __init__(self):
        self.frozen, self.thawed = threading.Event(), threading.Event()

    def __call__(self, request):
        if "step-" in request.url:
            self.frozen.set()
        if self.frozen.is_set():
            self.thawed.wait()
            return Answer(None)
        return None


def test_a_frozen_store_is_named_and_no_rank_is_called_hung(cli, s3):
    with proxied(s3, freezer := Freezer()) as proxy:
        done = cli("run", *flags(proxy.target), *ONE, "--hang-timeout", 3, code=3)
        freezer.thawed.set()
    assert "the store is down" in done.errors[0] and "hung" not in done.errors[0]
    assert "ckptbench clean s3://" in done.stderr


def test_sigterm_saves_the_result_though_the_store_is_frozen(cli, s3):
    with proxied(s3, freezer := Freezer()) as proxy:
        running = cli.start("run", *flags(proxy.target), *ONE)
        assert freezer.frozen.wait(60)
        running.popen.terminate()
        assert running.popen.wait(15) == 143
        freezer.thawed.set()
    assert running.json["status"] == "interrupted" and "ckptbench clean" in running.stderr
