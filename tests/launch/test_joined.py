"""Processes that have only a launcher's variables, on this host."""

import signal
import socket

from ckptbench.sandbox import free_port
from tests.support.command import ONCE, TINY, wait_until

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
