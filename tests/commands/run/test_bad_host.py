"""A bad day on the host and its folders."""

import os
import shutil
import tempfile
import time
from contextlib import suppress

import pytest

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


def test_a_dangling_link_is_refused(cli):
    (cli.folder / "link").symlink_to("gone")
    for target in ("link", "link/below"):
        assert "is a link to gone" in cli("run", "--target", target, code=2).errors[0]


def test_a_user_who_is_not_root_runs_and_restores_another_users_checkpoint(cli):
    root()
    with tempfile.TemporaryDirectory(dir="/var/tmp") as home:
        os.chown(home, 65534, 65534)
        options = ("--target", home, *TINY, *ONCE, *SYNC, "--json")
        [roots] = cli("run", *options, "--keep-data").json["cases"]
        # It may read this Python, wherever that is installed, and has no other right.
        rights = ("--inh-caps=+dac_read_search", "--ambient-caps=+dac_read_search")
        nobody = ("setpriv", "--reuid=65534", "--regid=65534", "--clear-groups", *rights)
        under = (*nobody, "env", "-C", home, f"HOME={home}")
        cli("run", *options, under=under)
        [case] = cli("restore", roots["location"], "--json", under=under).json["cases"]
    assert case["loads"][0]["verified"] and warned(case) == warned(roots) & {"cached-read"}


def warned(case):
    return {warning["code"] for warning in case["warnings"]}


@pytest.mark.thorough
def test_shared_memory_that_fills_in_mid_run_is_named(cli):
    options = (*MODEL, "--engine", "dcp", "--strategy", "async-process", "--dcp-stager", "fresh")
    under = after_mounting("-t tmpfs -o size=64m tmpfs /dev/shm")
    running = cli.start("run", *options, "--iterations", 1000, "--interval", "1s", under=under)
    running.wait_for("save 2:")
    running.rank(0)
    with open(f"/proc/{running.popen.pid}/root/dev/shm/filler", "wb", 0) as filler:
        while running.popen.poll() is None:
            with suppress(OSError):
                filler.write(bytes(1 << 20))
            time.sleep(0.002)
    assert "/dev/shm" in running.finish(3).errors[0]
