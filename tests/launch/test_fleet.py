"""Real ranks, whose entry points are the functions of this file."""

import json
import os
import subprocess
import time

import psutil
import pytest

from ckptbench.errors import RankError
from ckptbench.launch.local import LocalLauncher
from ckptbench.rank.engines.group import RankGroup
from tests.support.command import wait_until

VARIABLES = ("RANK", "LOCAL_RANK", "NODE_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE")


@pytest.fixture(scope="module")
def run():
    with LocalLauncher().fleet() as fleet:

        def start(entry, reports=None, hang_timeout_s=60):
            reports = [] if reports is None else reports
            fleet.run(
                f"tests.launch.test_fleet:{entry.__name__}",
                b"null",
                ranks=3,
                preload=["tests.launch.test_fleet"],
                hang_timeout_s=hang_timeout_s,
                on_report=lambda body: reports.append(json.loads(body)),
            )
            return reports

        yield start


def introduce(link, _):
    group = RankGroup.join(link.listen_fd)
    link.report(group.gather([int(os.environ[name]) for name in VARIABLES], list[int]))
    group.leave()


def test_ranks_form_a_group_with_the_usual_variables(run):
    assert max(run(introduce)) == [[rank, rank, 0, 3, 3] for rank in range(3)]


def misbehaving(link, fault):
    group = RankGroup.join(link.listen_fd)
    if group.rank == 2:
        fault()
    group.leave()


def divide(link, _):
    misbehaving(link, lambda: 1 / 0)


def test_a_bug_is_named_with_its_rank_and_traceback(run):
    with pytest.raises(RankError, match="rank 2: a bug in ckptbench: ZeroDivisionError") as caught:
        run(divide)
    assert caught.value.exit_code == 5 and "in misbehaving" in caught.value.__notes__[0]


def die_with_a_child(link, _):
    misbehaving(link, lambda: (link.report(subprocess.Popen(["sleep", "600"]).pid), os._exit(7)))


def test_a_death_is_blamed_on_the_dead_rank_and_takes_its_children(run):
    pids = []
    with pytest.raises(RankError, match="rank 2 died: it exited with code 7"):
        run(die_with_a_child, pids)
    wait_until(
        lambda: not psutil.pid_exists(pids[0]) or psutil.Process(pids[0]).status() == "zombie"
    )


def block_in_a_request(link, _):
    def block():
        with link.working("saving step 1"):
            link.meter.in_flight[0] = "write", "a/file"
            time.sleep(600)

    misbehaving(link, block)


def test_a_rank_that_lives_but_makes_no_progress_hangs(run):
    with pytest.raises(RankError, match=r"rank 2 hung: .* saving step 1, .* to write a/file"):
        run(block_in_a_request, hang_timeout_s=2)


def crawl(link, _):
    def tick():
        with link.working("saving step 1"):
            for _ in range(30):
                link.meter.tick()
                time.sleep(0.1)

    misbehaving(link, tick)
    link.report("done")


def test_slow_progress_is_no_hang_for_the_ranks_that_wait(run):
    assert run(crawl, hang_timeout_s=2) == ["done"] * 3


def deadlock(link, _):
    misbehaving(link, lambda: time.sleep(600))


def test_ranks_that_all_wait_hang(run):
    with pytest.raises(RankError, match="waited for each other"):
        run(deadlock, hang_timeout_s=2)
