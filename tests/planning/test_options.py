"""From what a user types to cases."""

import os

import pytest

from ckptbench.errors import UsageError
from ckptbench.planning.cases import Capacity, Planner
from ckptbench.planning.request import parse_request, run_options


def plan(gpus=0, **raw):
    return Planner(parse_request(raw, run_options())).plan(Capacity(gpus=gpus)).cases


def test_defaults_follow_the_gpus():
    assert [case.id for case in plan()] == [
        "local-mixed-native-sync-r2",
        "local-mixed-native-async-r2",
    ]
    assert [(c.config.device, c.config.ranks) for c in plan(gpus=4)] == [("cuda", 4)] * 2
    assert plan(gpus=4, device="cpu")[0].config.ranks == 2


def test_ids_name_the_swept_values_and_are_stable_while_seeds_are_fresh():
    raw = {"target": ["fast=/a", "/b"], "strategy": "sync", "part_size": "4MiB,8M", "interval": "1"}
    first, again = plan(**raw), plan(**raw)
    assert [c.id for c in first] == [c.id for c in again]
    assert first[1].id == "fast-mixed-native-sync-r2-part-size-8MiB"
    assert len({case.config.seed for case in first + again}) == 8


@pytest.mark.parametrize(
    ("typed", "backend", "place"),
    [
        ("S3://bucket/a//b/", "s3", "s3://bucket/a/b"),
        ("gcs://bucket", "gcs", "gs://bucket"),
        ("file:///mnt/my%20disk/", "local", "/mnt/my disk"),
        ("~/é", "local", os.path.expanduser("~/é")),
        ("/data/run=3", "local", "/data/run=3"),
    ],
)
def test_targets_as_people_type_them(typed, backend, place):
    target = plan(target=[typed])[0].target
    assert (target.backend, target.place, target.sandbox) == (backend, place, False)


def test_the_environment_names_a_target_unless_the_command_does(monkeypatch):
    monkeypatch.setenv("CKPTBENCH_TARGET", "/from/env")
    assert plan()[0].target.place == "/from/env"
    assert plan(target=["/typed"])[0].target.place == "/typed"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_config_file_takes_the_same_names_and_yields_to_flags(tmp_path, encoding):
    text = 'Ranks = [1, 4]\r\nstrategy = "ASYNC"\r\nsize-per-rank = "1 gib"\r\nno_fsync = true\r\n'
    (tmp_path / "c.toml").write_bytes(f"{text}iterations = 9\r\n".encode(encoding))
    configs = [case.config for case in plan(config=str(tmp_path / "c.toml"), iterations="2")]
    assert [(c.ranks, c.strategy, c.fsync, c.iterations) for c in configs] == [
        (1, "async", False, 2),
        (4, "async", False, 2),
    ]


@pytest.mark.parametrize(
    ("raw", "words"),
    [
        ({"iteratons": 3}, "did you mean 'iterations'"),
        ({"workload": "mixd"}, "did you mean 'mixed'"),
        ({"size_per_rank": "1MiB"}, "too small"),
        ({"size_per_rank": "lots"}, "not a size"),
        ({"backend": "s3", "part_size": "1MiB"}, "s3 takes 5MiB"),
        ({"backend": "s3", "target": ["/mnt"]}, "cannot reach"),
        ({"target": ["nfs01:/export"]}, "mount it"),
        ({"size_per_rank": "1,5G"}, "with a point"),
        ({"target": ["s3:/bucket"]}, "lacks a slash"),
        ({"target": ["a=/x", "a=/y"]}, "two targets"),
        ({"endpoint_url": "http://127.0.0.1:9"}, "needs a bucket"),
        ({"target": ["s3://a", "gs://b"], "endpoint_url": "http://h"}, "cannot serve two kinds"),
        ({"target": ["near=s3://a"], "storage_option": ["naer:region=x"]}, "did you mean 'near'"),
        ({"ranks": ",".join(map(str, range(1, 600)))}, "past the limit"),
    ],
)
def test_mistakes_are_named(raw, words):
    with pytest.raises(UsageError, match=words):
        plan(**raw)


def test_no_secret_in_a_url_reaches_a_config_or_an_error():
    config = plan(target=["s3://b"], endpoint_url="http://me:hunter22@127.0.0.1:9")[0].config
    assert config.endpoint_url == "http://***@127.0.0.1:9"
    with pytest.raises(UsageError) as caught:
        plan(target=["s3://me:hunter23@bucket"])
    assert "hunter23" not in str(caught.value)


def test_a_storage_option_can_be_for_one_target_or_one_backend():
    options = ["s3:region=a", "far:region=b", "far:endpoint_url=https://far/", "ca_bundle=c"]
    cases = plan(target=["s3://x", "far=s3://y", "gs://z"], storage_option=options, strategy="sync")
    assert [(case.target.endpoint_url, case.target.options) for case in cases] == [
        (None, {"ca_bundle": "c", "region": "a"}),
        ("https://far", {"ca_bundle": "c", "region": "b"}),
        (None, {"ca_bundle": "c"}),
    ]
