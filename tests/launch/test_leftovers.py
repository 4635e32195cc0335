"""Nothing is left on a host, however its processes end."""

import glob
import os
import signal
import tempfile

import pytest

from tests.support.command import MODEL, ONCE, TINY, wait_until
from tests.support.needs import thorough

ENDLESS = ("--iterations", 100_000, "--keep-last", 1)


@pytest.fixture
def temporary(cli):
    """The command's temporary folder. A socket's path in a test's own folder would be too long."""
    with tempfile.TemporaryDirectory() as folder:
        yield folder


def ours(folder):
    return [name for name in os.listdir(folder) if not name.startswith("torchinductor")]


def staging(cli, temporary):
    running = cli.start("run", *TINY, *ENDLESS, "--strategy", "staged", env={"TMPDIR": temporary})
    running.wait_for("save 2:")
    assert len(ours(temporary)) == 2
    return running


def test_a_killed_agent_leaves_no_staged_files(cli, temporary):
    running = staging(cli, temporary)
    running.rank(0).parent().kill()
    running.finish(3).assert_nothing_left()
    assert ours(temporary) == []


def test_clean_finds_the_staged_files_of_a_job_that_was_killed_whole(cli, temporary):
    running = staging(cli, temporary)
    family = running.family()
    for number in (signal.SIGSTOP, signal.SIGKILL):
        for process in family:
            process.send_signal(number)
    running.assert_nothing_left()
    assert len(cli("clean", ".", "--yes", "--json").json["runs"]) == 2
    cli("clean", temporary, "--yes")
    assert ours(temporary) == []


@pytest.mark.parametrize(
    ("engine", "victim"),
    [("dcp", "writer"), thorough("dcp", "agent"), thorough("megatron", "agent")],
)
def test_a_kill_while_a_writer_starts_is_named_and_leaves_nothing(cli, temporary, engine, victim):
    options = (*MODEL, *ONCE, "--engine", engine, "--strategy", "async-process", "--ranks", 1)
    running = cli.start("run", *options, env={"TMPDIR": temporary})
    rank = running.rank(0)
    [writer, *_] = wait_until(
        lambda: [p for p in rank.children() if "spawn_main" in str(p.cmdline())]
    )
    semaphores = f"/dev/shm/sem.{ours(temporary)[0]}*"
    (writer if victim == "writer" else rank.parent()).kill()
    [error] = running.finish(3).errors
    assert ("writer process died" if victim == "writer" else "has ended") in error
    running.assert_nothing_left()
    assert ours(temporary) == glob.glob(semaphores) == []
