"""A Ray cluster of two hosts."""

import os
import secrets
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from tests.support.command import ONCE, ROOT, TINY, wait_until
from tests.support.hosts import BIN

pytestmark = pytest.mark.xdist_group("ray")
QUIET = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "disabled",
    "RAY_AUTH_MODE": "token",
    "RAY_AUTH_TOKEN": secrets.token_hex(32),
}


@pytest.fixture(scope="module")
def on_ray(hosts):
    """Ray's processes end with the hosts. Its sockets need a short path."""
    with tempfile.TemporaryDirectory(prefix="ray", ignore_cleanup_errors=True) as home:
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        env = QUIET | {
            "HOME": home,
            "RAY_TMPDIR": home,
            "PYTHONPATH": str(ROOT),
        }
        roles = (["--head", "--include-dashboard=false"], ["--address=10.77.0.1:6379"])
        for host, role in zip(hosts, roles, strict=True):
            sizes = [
                f"--node-ip-address={host.address}",
                "--num-cpus=2",
                "--object-store-memory=80000000",
            ]
            log = Path(home, host.name)
            with log.open("w") as out:
                start = [*host.under(home), f"{BIN}/ray", "start", *role, *sizes, "--block"]
                node = subprocess.Popen(
                    start, env=os.environ | env | {"PYTHONUNBUFFERED": "1"}, stdout=out, stderr=out
                )
            wait_until(
                lambda log=log, node=node: "runtime started" in log.read_text() or node.poll()
            )
            assert node.poll() is None, log.read_text()

        def run(cli, *arguments, code=0):
            cluster = ("--launcher", "ray", "--ray-address", "10.77.0.1:6379", "--json")
            return cli(*arguments, *cluster, host=hosts[0], env=env, code=code)

        yield run


def test_ranks_run_as_actors_on_both_nodes(cli, on_ray):
    result = on_ray(cli, "run", *TINY, *ONCE, "--ranks-per-node", 2, "--cpus-per-rank", 0.5).json
    assert result["environment"]["launcher"] == "ray"
    assert [rank["host"] for rank in result["cases"][1]["ranks"]] == ["alpha"] * 2 + ["beta"] * 2


def test_a_drill_restarts_with_new_actors(cli, on_ray):
    schedule = ("--steps", 6, "--save-every", 2, "--crash-at", 5, "--ranks-per-node", 1)
    [case] = on_ray(cli, "drill", *TINY, *schedule).json["cases"]
    assert (case["drill"]["final_step"], case["drill"]["faults"][0]["resumed_from_step"]) == (6, 4)
    assert "rank 1 on beta died" in case["drill"]["faults"][0]["error"]


def test_an_unshared_path_and_a_lack_of_room_are_refused(cli, on_ray, unshared):
    done = on_ray(cli, "run", *TINY, "--target", unshared, "--ranks-per-node", 1, code=2)
    assert "alpha and on beta" in done.errors[0]
    done = on_ray(cli, "run", *TINY, "--ranks", 5, "--launch-timeout", 6, code=2)
    assert "Ray found no room" in done.errors[0] and "waiting up to 6 s" in done.stderr


def test_secrets_reach_the_actors_and_never_cross_the_cable_in_clear(cli, on_ray, hosts):
    sniffer = (
        "import socket, sys; tap = socket.socket(socket.AF_PACKET, socket.SOCK_RAW, 0x0300); "
        "tap.bind(('eth0', 0)); print(flush=True)\n"
        "with open(sys.argv[1], 'wb', 0) as out:\n"
        "    while True: out.write(tap.recv(2**16))"
    )
    command = [*hosts[1].enter[:4], sys.executable, "-c", sniffer, cli.folder / "traffic"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as tap:
        tap.stdout.readline()
        between = ("--between", f"echo hunter22 >> {cli.folder}/ran")
        try:
            on_ray(cli, "run", *TINY, *ONCE, "--strategy", "sync", "--ranks-per-node", 1, *between)
        finally:
            tap.kill()
    traffic = (cli.folder / "traffic").read_bytes()
    assert (cli.folder / "ran").read_text().split() == ["hunter22"] * 2
    assert b"ckptbench.rank.loop" in traffic and b"hunter22" not in traffic
