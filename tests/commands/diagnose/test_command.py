"""`diagnose` as a real command. `test_simulated.py` tests its answers without a real clock.

How often it is right, and how fast, is measured in `benchmarks/diagnosis.py`.
"""

import json
import threading
import tomllib

import pytest

from tests.support.command import ONCE, TINY
from tests.support.engines import PLAIN, engine_file
from tests.support.link import behind_link
from tests.support.proxy import proxied
from tests.support.servers import contents, flags, open_uploads, reach
from tests.support.slowmount import slow_mount

GB = ("--workload", "gb", "--ranks", 1, "--device", "cpu")


@pytest.mark.thorough
def test_it_names_latency_and_its_config_file_runs(cli, s3):
    (cli.folder / "small.toml").write_text('[[files]]\ncount = 16\nsize = "4KiB"\n')
    work = ("--workload", "small.toml", "--ranks", 1, "--concurrency", 1, "--iterations", 9)
    with behind_link(s3, delay_s=0.05) as far:
        done = cli("diagnose", *flags(far), *work, "--time-limit", "70s")
        [saved], [config] = (list(cli.folder.glob(f"results/*.{end}")) for end in ("json", "toml"))
        [case] = cli(
            "run", "--config", config, *reach(far), *ONCE, "--strategy", "sync", "--json"
        ).json["cases"]
    found = json.loads(saved.read_text())["diagnosis"]
    assert (found["save"]["limit"], found["load"]["limit"]) == ("latency", "latency")
    assert found["save"]["confirmed"] and "ignore --iterations" in done.stderr
    assert case["config"]["concurrency"] == found["save"]["settings"]["concurrency"] > 1
    assert "are limited by the latency of requests." in done.stdout.strip().splitlines()[0]
    secret = s3.options["secret_access_key"]
    assert secret not in config.read_text() + saved.read_text() and contents(s3) == {}
    cli("report", saved, "-o", "why.html", "-o", "again.toml")
    assert "the storage alone" in (cli.folder / "why.html").read_text()
    assert (cli.folder / "again.toml").read_text() == config.read_text()


def test_it_blames_an_engine_that_sleeps_and_claims_no_gain(cli):
    sleeper = PLAIN.replace("folder):\n", "folder):\n    __import__('time').sleep(0.6)\n")
    work = (*TINY, "--ranks", 1, "--engine", engine_file(cli, sleeper))
    # Other tests change the rate of the disk, and a diagnosis starts again whenever it falls.
    with slow_mount(cli.folder / "steady", "all files", bytes_per_s=2e6) as mount:
        options = ("--target", mount, *work, "--time-limit", "60s", "-o", "best.toml", "--json")
        found = cli("diagnose", *options).json
        assert not list(mount.iterdir())
    for finding in (found["diagnosis"]["save"], found["diagnosis"]["load"]):
        assert (finding["limit"], finding["gain"]) == ("engine", 1)
        assert [r["name"] for r in finding["evidence"]["ladder"]] == ["storage", "client", "engine"]
    assert tomllib.loads((cli.folder / "best.toml").read_text())["run"]["engine"] == "mine.py"


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("link", "limit"),
    [({"rate": 20e6}, "total-bandwidth"), ({"connection_rate": 5e6}, "per-connection")],
)
def test_it_tells_a_total_cap_from_one_on_each_connection(cli, s3, link, limit):
    with behind_link(s3, **link) as far:
        options = (*flags(far), *GB, "--concurrency", 2, "--time-limit", "50s", "--json")
        found = cli("diagnose", *options).json["diagnosis"]
    assert (found["save"]["limit"], found["save"]["cap"]) == (limit, None)
    assert bool(found["save"]["confirmed"]) == (limit == "per-connection")


def test_a_trial_that_outlasts_the_time_is_ended_and_cleaned_up(cli, s3):
    with behind_link(s3, connection_rate=1e3) as far:
        found = cli("diagnose", *flags(far), *GB, "--time-limit", "5s", "--json").json
    assert found["diagnosis"]["save"]["limit"] == "unclear" and found["status"] == "ok"
    assert found["diagnosis"]["save"]["doubt"] == "the time ran out"
    assert contents(s3) == {} and open_uploads(s3) == []


@pytest.mark.thorough
@pytest.mark.parametrize("credit_mb", [25, 60, 150])
def test_more_connections_are_not_promised_once_the_burst_credit_is_spent(cli, s3, credit_mb):
    def total(passed_bytes):
        return 1e9 if passed_bytes < credit_mb * 1e6 else 6e6

    with behind_link(s3, rate=total, connection_rate=10e6) as far:
        options = (*flags(far), *GB, "--concurrency", 1, "--time-limit", "25s", "--json")
        found = cli("diagnose", *options).json["diagnosis"]
    for finding in (found["save"], found["load"]):
        assert finding["limit"] in ("total-bandwidth", "unclear") and not finding["confirmed"]
        assert all(point["mb_s"] < 9 for point in finding["evidence"]["curve"])


@pytest.mark.thorough
def test_a_clean_up_that_the_store_holds_up_is_given_up_with_its_command(cli, s3):
    answering = threading.Event()

    def rule(request):
        if "?delete" in request.url and b"step-" in request.body:
            answering.wait(200)

    with proxied(s3, rule) as proxy:
        done = cli("diagnose", *flags(proxy.target), *TINY, "--time-limit", "5s")
        answering.set()
    assert "the time limit has passed" in done.stderr and "ckptbench clean" in done.stderr


def test_wrong_data_ends_it_with_no_advice(cli):
    forgetful = PLAIN.replace("state[name].copy_(tensor)", "pass")
    work = (*TINY, "--ranks", 1, "--engine", engine_file(cli, forgetful), "-o", "best.toml")
    assert cli("diagnose", *work, "--time-limit", "45s", "--json", code=4).json["diagnosis"] is None
    assert not (cli.folder / "best.toml").exists()


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (("diagnose", "--concurrency", "1,2"), "takes no list and one target"),
        (("diagnose", "--time-limit", "0"), "--time-limit"),
        (("run", "-o", "best.toml"), "the name must end in"),
    ],
)
def test_bad_input_is_refused(cli, words, cause):
    assert cause in cli(*words, code=2).errors[0]
