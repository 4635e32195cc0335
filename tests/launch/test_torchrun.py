"""Two hosts under torchrun."""

import itertools
import json

import pytest

from tests.support.command import MODEL, ONCE, TINY
from tests.support.engines import PLAIN, engine_file
from tests.support.hostlinks import store_behind_links
from tests.support.models import safetensors_model
from tests.support.servers import flags

_ports = itertools.count(29600)


def torchrun(cli, hosts, *arguments, each=1, restarts=0, dynamic=False):
    port = next(_ports)

    def start(number, host):
        meeting = ["--rdzv-backend=c10d", f"--rdzv-endpoint=alpha:{port}", "--rdzv-id=job"]
        static = ["--master-addr=alpha", f"--master-port={port}", f"--node-rank={number}"]
        job = ["--nnodes=2", f"--nproc-per-node={each}", f"--max-restarts={restarts}"]
        command = [*job, *(meeting if dynamic else static), "-m", "ckptbench", *arguments]
        return cli.start(*command, module="torch.distributed.run", host=host)

    return start(0, hosts[0]), start(1, hosts[1])


def on_hosts(cli, hosts, *arguments, second=(), env=()):
    """With torchrun's variables alone, for what does not depend on torchrun itself."""
    job = {"WORLD_SIZE": "2", "MASTER_ADDR": "alpha", "MASTER_PORT": str(next(_ports))} | dict(env)
    return [
        cli.start(*arguments, *more, env=job | {"RANK": str(rank)}, host=hosts[rank])
        for rank, more in enumerate(((), second))
    ]


def finished(nodes, code=0):
    return [node.finish(code) for node in nodes]


def the_result(cli):
    [path] = cli.folder.glob("results/*.json")
    return json.loads(path.read_text())


def test_one_result_holds_each_host_and_ranks_load_as_another_hosts(cli, hosts):
    sweep = ("--ranks", "2,3", "--strategy", "async", "--keep-data")
    finished(torchrun(cli, hosts, "run", *MODEL, *ONCE, *sweep, each=2))
    result = the_result(cli)
    assert result["environment"]["launcher"] == "torchrun"
    assert [host["name"] for host in result["environment"]["hosts"]] == ["alpha", "beta"]
    alone, spread = result["cases"]
    assert [(h["name"], h["ranks"]) for h in alone["summary"]["hosts"]] == [("alpha", 2)]
    assert [(h["name"], h["ranks"]) for h in spread["summary"]["hosts"]] == [
        ("alpha", 2),
        ("beta", 1),
    ]
    saved, loaded = (
        [r["payload_bytes"] for r in spread[k][0]["ranks"]] for k in ("saves", "loads")
    )
    assert loaded == [saved[2], saved[0], saved[1]] != saved

    first, _ = finished(on_hosts(cli, hosts, "restore", spread["location"], "--ranks", 2, "--json"))
    assert first.json["cases"][0]["loads"][0]["verified"]


def test_frameworks_and_a_users_engine_run_across_hosts(cli, hosts):
    engines = f"dcp,safetensors,{engine_file(cli, PLAIN)}"
    finished(on_hosts(cli, hosts, "run", *MODEL, *ONCE, "--engine", engines, "--strategy", "async"))
    dcp, _, own = the_result(cli)["cases"]
    assert all(case["loads"][0]["verified"] for case in (dcp, own))
    assert "syncfs" in {entry["op"] for entry in own["requests"]}
    assert own["saves"][0]["unsynced_bytes"] is None


def test_an_unshared_path_is_refused_unless_it_is_asked_for(cli, hosts, unshared):
    work = ("run", *TINY, "--target", unshared, "--strategy", "async", "--iterations", 2)
    first, second = finished(torchrun(cli, hosts, *work), 1)
    assert "not the same storage on alpha and on beta" in first.errors[0]
    assert second.errors == first.errors and "exitcode  : 2" in second.stderr
    finished(on_hosts(cli, hosts, *work, "--node-local"))
    assert [list(host.own.iterdir()) for host in hosts] == [[], []]

    finished(on_hosts(cli, hosts, *work, "--node-local", "--keep-data", "--keep-last", 1))
    for rank, host in enumerate(hosts):
        [manifest] = host.own.rglob("manifest.json")
        assert [name[:10] for name in json.loads(manifest.read_text())["files"]] == [
            f"rank-{rank:05}"
        ]
        assert list(host.own.glob("*/.ckptbench-run.json"))


def test_hosts_with_other_options_are_refused(cli, hosts):
    job = {"TORCHELASTIC_RUN_ID": "ours"}
    first, _ = finished(on_hosts(cli, hosts, "run", *TINY, second=("--no-fsync",), env=job), 2)
    assert "rank 1 on beta has other options than rank 0 on alpha: --fsync" in first.errors[0]


def test_a_hung_rank_on_another_host_is_named_and_ends_every_node(cli, hosts):
    endless = ("--iterations", 100_000, "--keep-last", 1, "--strategy", "sync", "--hang-timeout", 3)
    first, second = on_hosts(cli, hosts, "run", *TINY, *endless)
    first.wait_for("save 3:")
    second.rank(1).suspend()
    for node in finished((first, second), 3):
        node.assert_nothing_left()
    assert "rank 1 on beta hung" in first.errors[0] and the_result(cli)["exit_code"] == 3


def test_a_drill_is_restarted_by_torchrun_and_writes_one_result(cli, hosts):
    drill = ("drill", *MODEL, "--steps", 8, "--save-every", 2, "--crash-at", "3,7")
    finished(torchrun(cli, hosts, *drill, restarts=2, dynamic=True))
    drill = the_result(cli)["cases"][0]["drill"]
    assert (drill["final_step"], drill["restarts"], drill["verified"]) == (8, 2, True)
    assert [fault["resumed_from_step"] for fault in drill["faults"]] == [2, 6]
    assert 0 < drill["goodput"] < 1 and not list(cli.folder.glob("ckptbench-*"))


def test_localhost_on_rank_0_alone_does_not_make_the_job_one_host(cli, hosts):
    job = {"WORLD_SIZE": "2", "MASTER_PORT": str(next(_ports))}
    envs = [
        job | {"RANK": str(n), "MASTER_ADDR": at} for n, at in enumerate(("localhost", "alpha"))
    ]
    finished(
        [
            cli.start("run", *TINY, *ONCE, env=env, host=on)
            for env, on in zip(envs, hosts, strict=True)
        ]
    )
    assert [rank["host"] for rank in the_result(cli)["cases"][0]["ranks"]] == ["alpha", "beta"]


@pytest.mark.thorough
@pytest.mark.parametrize(("cap", "rates"), [("store", (10e6, 0)), ("host", (0, 10e6))])
def test_a_diagnosis_on_two_hosts_tells_whose_cap_it_is(cli, hosts, cap, rates):
    with store_behind_links(hosts, *rates) as target:
        work = ("--workload", "gb", "--size-per-rank", "10MiB", "--concurrency", 2)
        options = (*flags(target), *work, "--part-size", "5MiB", "--time-limit", "80s")
        finished(on_hosts(cli, hosts, "diagnose", *options))
    found = the_result(cli)["diagnosis"]["save"]
    assert (found["limit"], found["cap"]) == ("total-bandwidth", cap)


def test_two_hosts_share_one_read_of_a_model(cli, hosts):
    model = safetensors_model(cli.folder / "model")
    options = ("--safetensors-load", "share", "--iterations", 1)
    finished(torchrun(cli, hosts, "restore", model, *options, each=2))
    [case] = the_result(cli)["cases"]
    asked_bytes = [rank["read_bytes"] for rank in case["loads"][0]["ranks"]]
    assert asked_bytes == pytest.approx([case["payload_bytes"] / 4] * 4, rel=0.01)


def test_a_copy_that_differs_on_one_host_is_named(cli, hosts, unshared):
    for host, last_byte in zip(hosts, b"ab", strict=True):
        (host.own / "weights.bin").write_bytes(bytes(2**20) + bytes([last_byte]))
    first, second = on_hosts(cli, hosts, "restore", unshared / "weights.bin")
    assert "weights.bin: it differs between ranks 0 and 1" in first.finish(4).stderr
    second.finish(4)
    for host in hosts:
        (host.own / "weights.bin").unlink()
