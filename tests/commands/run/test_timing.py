"""What each clock covers. A proxy holds requests back, so only lower bounds are asserted."""

import time

from tests.support.command import TINY
from tests.support.proxy import proxied
from tests.support.servers import flags

DELAY_S = 0.4


def delaying(method, text):
    def rule(request):
        if request.method == method and text in request.url:
            time.sleep(DELAY_S)

    return rule


def run(cli, s3, rule, *options):
    with proxied(s3, rule) as proxy:
        arguments = (*flags(proxy.target), *TINY, "--warmup", 0, "--json", *options)
        return cli("run", *arguments).json["cases"]


def test_a_save_lasts_until_its_slowest_rank_and_only_sync_stalls_for_it(cli, s3):
    sync, background = run(cli, s3, delaying("PUT", "rank-00001"), "--iterations", 1)
    for case in (sync, background):
        [save] = case["saves"]
        assert save["save_s"] > DELAY_S and save["ranks"][1]["done_s"] > DELAY_S
    assert sync["saves"][0]["stall_s"] >= sync["saves"][0]["save_s"]
    assert background["saves"][0]["stall_s"] < background["saves"][0]["save_s"] - DELAY_S / 2


def test_a_save_includes_its_commit(cli, s3):
    [case] = run(cli, s3, delaying("PUT", "manifest"), "--iterations", 1, "--strategy", "async")
    assert case["saves"][0]["save_s"] > case["saves"][0]["commit_s"] > DELAY_S


def test_a_load_lasts_until_its_slowest_rank(cli, s3):
    [case] = run(cli, s3, delaying("GET", "rank-00001"), "--iterations", 1, "--strategy", "sync")
    assert case["loads"][0]["load_s"] > DELAY_S
    [get] = [entry for entry in case["summary"]["latencies"] if entry["op"] == "get"]
    assert get["count"] == 2 and get["p99_s"] > 0.99 * DELAY_S


def test_back_pressure_is_the_stall_of_the_save_waited_for_but_the_drain_is_not(cli, s3):
    options = ("--iterations", 2, "--strategy", "async", "--interval", "0")
    [case] = run(cli, s3, delaying("PUT", "rank-"), *options)
    waited_for, drained = case["saves"]
    assert waited_for["stall_s"] > DELAY_S / 2
    assert all(rank["backpressure_s"] > 0 for rank in waited_for["ranks"])
    assert all(rank["backpressure_s"] == 0 for rank in drained["ranks"])
    assert "best-case-stall" not in {warning["code"] for warning in case["warnings"]}


def test_an_interval_longer_than_the_hang_timeout_is_no_hang(cli):
    options = ("--interval", "3s", "--hang-timeout", "2s", "--iterations", 1, "--strategy", "async")
    first, second = cli("run", *TINY, *options, "--json").json["cases"][0]["saves"]
    assert second["ranks"][0]["start_s"] - first["ranks"][0]["start_s"] > 3


def test_calibration_finds_the_ceiling_and_a_slow_store_is_far_below_it(cli):
    options = ("--inject", "slow:rank=0,rate=1MB/s", "--strategy", "sync", "--iterations", 2)
    done = cli("run", *TINY, *options, "--engine", "native,torch", "--calibrate", "--json")
    native, framework = done.json["cases"]
    assert 0 < native["ceiling"]["save_share"] < 0.5 and 0 < native["ceiling"]["load_share"] < 0.5
    assert framework["ceiling"]["load_mb_s"] is None and len(native["saves"]) == 3
    assert "client-bound" not in done.stderr
