"""A bad day on the host and its folders."""

import os
import shutil

from tests.support.command import MODEL, ONCE, TINY
from tests.support.needs import root

SYNC = ("--strategy", "sync")


def after_mounting(mount):
    """The mount is the command's alone, and goes with it."""
    root()
    return "unshare", "--mount", "sh", "-c", f'mount {mount} && exec "$@"', "sh"


def test_a_read_only_folder_and_one_without_permission_are_refused(cli, local):
    under = after_mounting(f"-t tmpfs -o ro tmpfs {local.place}")
    assert "Read-only" in cli("run", "--target", local.place, under=under, code=2).errors[0]
    os.chmod(local.place, 0o555)
    humbled = ("setpriv", "--bounding-set=-dac_override")
    assert (
        "Permission denied" in cli("run", "--target", local.place, under=humbled, code=2).errors[0]
    )


def test_a_target_that_vanishes_fails_the_run_and_is_not_made_again(cli, local):
    options = ("--target", local.place, *TINY, *SYNC, "--iterations", 100, "--interval", "1s")
    running = cli.start("run", *options)
    running.wait_for("save 2:")
    shutil.move(local.place, cli.folder / "moved")
    assert running.popen.wait(60) in (3, 4) and local.place in running.errors[0]
    assert not os.path.exists(local.place)


def test_a_small_shared_memory_mount_refuses_only_what_needs_it(cli):
    sweep = ("--engine", "native,dcp", "--strategy", "async-process", "--json")
    under = after_mounting("-t tmpfs -o size=64k tmpfs /dev/shm")
    refused, ran = cli("run", *MODEL, *ONCE, *sweep, under=under, code=2).json["cases"]
    assert "shared memory in /dev/shm" in refused["error"] and ran["status"] == "ok"


def test_a_low_limit_of_open_files_is_enough_or_is_named(cli):
    work = ("run", "--workload", "kb", *ONCE, *SYNC)
    cli(*work, under=("prlimit", "--nofile=128"))
    done = cli(*work, "--ranks", 12, "--concurrency", 64, under=("prlimit", "--nofile=24"), code=2)
    assert "ulimit -n" in done.errors[0]


def test_two_runs_share_a_target_with_an_awkward_name(cli):
    place = cli.folder / "café au lait"
    env = {"HOME": str(cli.folder)}
    typed = ("~/café au lait/", place.as_uri())
    runs = [cli.start("run", "--target", each, *TINY, "--json", env=env) for each in typed]
    assert [run.finish().json["cases"][0]["location"].startswith(f"{place}/") for run in runs] == [
        True
    ] * 2
    assert os.listdir(place) == []
