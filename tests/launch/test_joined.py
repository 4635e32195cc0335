"""Processes that have only a launcher's variables, on this host."""

import signal
import socket

from ckptbench.runner.sandbox import free_port
from tests.support.command import ONCE, TINY, wait_until
from tests.support.servers import reach
from tests.support.tap import tapped

ENDLESS = ("run", *TINY, "--iterations", 100_000, "--keep-last", 1, "--json")


def job(size=2):
    shared = {"WORLD_SIZE": str(size), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    return [shared | {"RANK": str(rank)} for rank in range(size)]


def test_a_killed_process_is_named_and_the_others_end_alike(cli):
    first, second, third = (cli.start(*ENDLESS, env=env) for env in job(3))
    first.wait_for("save 2:")
    second.popen.kill()
    assert "the process of rank 1 on" in first.finish(3).json["error"]
    for each in (third.finish(3), second, first):
        each.assert_nothing_left()
    assert not list(cli.folder.glob("ckptbench-*"))


def test_a_signal_to_any_process_stops_the_job_cleanly(cli):
    first, second = (cli.start(*ENDLESS, env=env) for env in job())
    first.wait_for("save 2:")
    second.popen.send_signal(signal.SIGTERM)
    assert first.finish(143).json["status"] == "interrupted" and second.finish(143).stdout == ""


def test_a_stranger_is_dropped_and_a_missing_rank_is_named(cli):
    env, _ = job()
    first = cli.start(*ENDLESS, "--launch-timeout", 4, env=env)
    with socket.socket() as stranger:
        wait_until(lambda: stranger.connect_ex(("127.0.0.1", int(env["MASTER_PORT"]))) == 0)
        stranger.sendall(b"GET / HTTP/1.1\r\n\r\n")
        assert stranger.recv(1) == b""
    assert first.finish(3).errors[0].endswith("1") and "did not join" in first.errors[0]


def test_a_rank_of_another_job_is_turned_away_and_the_job_goes_on(cli):
    ours, second = job()
    command = ("run", *TINY, *ONCE, "--json")
    first = cli.start(*command, env=ours)
    stranger = cli.start("run", "--workload", "kb", "--launch-timeout", 5, env=second)
    first.wait_for("a process was turned away")
    assert "another job" in stranger.finish(3).errors[0]
    cli(*command, env=second)
    assert first.finish().json["status"] == "ok" and first.stderr.count("turned away") == 1


def test_no_secret_crosses_a_connection_to_another_host(cli, s3):
    """The second rank reaches the first through a relay, which keeps all that passes."""
    ours, theirs = job()
    place = ("--target", s3.place, *reach(s3), "--between", "echo said-$((6*7)); exit 1 # hunter22")
    command = ("run", *place, *TINY, *ONCE, "--strategy", "sync")
    first = cli.start(*command, env=ours)
    with tapped(int(ours["MASTER_PORT"])) as (port, traffic):
        second = cli(*command, env=theirs | {"MASTER_PORT": str(port)}, code=3)
    assert "save 1:" in first.finish(3).stderr and "said-42" in first.stderr + second.stderr
    assert s3.place.encode() in traffic
    for secret in (s3.options["secret_access_key"], s3.options["access_key_id"], "hunter22"):
        assert secret.encode() not in traffic


def test_another_version_is_refused(cli):
    (cli.folder / "site").mkdir()
    (cli.folder / "site/sitecustomize.py").write_text(
        "import platform; platform.python_version = lambda: '3.99'"
    )
    ours, theirs = job()
    first = cli.start(*ENDLESS, env=ours)
    cli(*ENDLESS, env=theirs | {"PYTHONPATH": str(cli.folder / "site")}, code=2, cold=True)
    assert "and 3.99 on" in first.finish(2).errors[0]


def strained(cli, what, *options, env=(), code=0):
    arguments = ("run", *TINY, *ONCE, "--strategy", "sync", *options)
    env = {"STRAINED": what, **dict(env)}
    return cli(*arguments, module="tests.support.strained", env=env, code=code)


def test_a_slow_gloo_start_is_no_hang(cli):
    assert "hung" not in strained(cli, "gloo", "--hang-timeout", 1.5).stderr


def test_a_failed_fork_or_accept_keeps_its_cause(cli):
    assert (
        "could not be started: the host allows no more processes"
        in strained(cli, "fork", code=3).errors[0]
    )
    assert "no more open files" in strained(cli, "accept", env=job()[0], code=3).errors[0]
