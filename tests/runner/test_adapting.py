"""The warm-up's choice of concurrency: its rules on known curves, and a real capped link."""

import random
from types import SimpleNamespace

import pytest

from ckptbench.planning import adapting
from ckptbench.planning.cases import Capacity, Planner
from ckptbench.planning.config import Config
from ckptbench.planning.request import parse_request, run_options
from ckptbench.rank.adapting import _Search
from ckptbench.units import GIB, MIB
from tests.support import servers
from tests.support.link import behind_link

ON_S3 = Config(backend="s3", client="lean", concurrency=32, part_size_bytes=32 * MIB, ranks=1)


def chosen(save_rate, load_rate=None, most=256, requests=1000):
    """Each rate is a function of the connections."""

    def rates(connections, *_):
        trials.count += 1
        return {"save": save_rate(connections), "load": (load_rate or save_rate)(connections)}, 0.4

    trials = SimpleNamespace(
        config=ON_S3,
        count=0,
        spent_s=0,
        most_connections=most,
        largest_file_bytes=0,
        rates=rates,
        in_flight=lambda connections, _: connections,
        most_requests=lambda *_: requests,
        part_bytes=lambda connections, phase: adapting.part_bytes_for(
            ON_S3, GIB, connections, phase
        ),
    )
    choice = _Search(trials).choose()
    assert trials.count <= adapting.MOST_TRIALS
    return choice.concurrency, choice.load_concurrency


def test_it_climbs_until_the_link_is_full_for_each_phase_by_itself():
    assert chosen(lambda n: min(2 * n, 200)) == (128, 128)
    assert chosen(lambda n: 2 * n if n <= 64 else 90, lambda n: n) == (64, 256)
    assert chosen(lambda n: n, most=64) == (64, 64)
    assert chosen(lambda n: 100 if n <= 8 else 85) == (8, 8)


def test_it_opens_no_more_connections_than_there_are_requests():
    assert chosen(lambda n: min(2 * n, 200), requests=52) == (52, 52)


def test_noise_on_a_flat_curve_seldom_moves_it_and_one_stalled_trial_never_lowers_it():
    rng = random.Random(0)
    choices = [chosen(lambda _: rng.gauss(100, 4))[0] for _ in range(200)]
    assert choices.count(32) > 180
    stalls = iter([1, 0.02])  # The first trial only sizes the others.
    assert chosen(lambda n: min(n, 32) * next(stalls, 1), lambda n: min(n, 32))[0] >= 32


@pytest.mark.parametrize(
    ("rank_bytes", "connections", "save_mib", "load_mib"),
    [(GIB, 32, 32, 32), (GIB, 128, 8, 8), (256 * MIB, 128, 5, 2), (1500 * MIB, 32, 24, 24)],
)
def test_each_connection_gets_as_many_parts_as_the_others(
    rank_bytes, connections, save_mib, load_mib
):
    sizes = (adapting.part_bytes_for(ON_S3, rank_bytes, connections, p) for p in ("save", "load"))
    assert [size / MIB for size in sizes] == [save_mib, load_mib]


@pytest.mark.parametrize(
    "given",
    [{}, {"concurrency": 32}, {"part-size": "8MiB"}, {"warmup": 0}, {"client": "boto3"}],
)
def test_only_what_the_user_leaves_open_is_chosen(given):
    options = {name.replace("-", "_"): value for name, value in given.items()}
    request = parse_request({"target": "s3://bucket", **options}, run_options())
    assert {case.config.adapts for case in Planner(request).plan(Capacity()).cases} == {not given}


def test_loads_fill_a_link_that_caps_each_connection_and_an_older_run_still_compares(cli, s3):
    work = ("--workload", "gb", "--size-per-rank", "64MiB", "--ranks", 1, "--strategy", "sync")
    work += ("--iterations", 1)
    with behind_link(s3, connection_rate=1e6) as far:
        done = cli("run", *servers.flags(far), *work, "-o", "new.json")
        cli("run", *servers.flags(far), *work, "--warmup", 0, "-o", "old.json")
    [case] = cli("report", "new.json", "--json").json["cases"]
    assert case["config"]["load_part_size_bytes"] <= 2 * MIB and case["loads"][0]["verified"]
    assert "the warm-up chose" in " ".join(done.stdout.split()) and servers.contents(s3) == {}
    assert cli("gate", "new.json", "--baseline", "old.json", "--json").json["verdict"] == "improved"
