"""A checkpoint that was committed and kept, and is gone, is lost data. A copy is another store."""

import shutil
from pathlib import Path

import pytest

from tests.support.command import TINY
from tests.support.link import behind_link
from tests.support.servers import contents, flags, reach, store_at

WRITE = ("run", *TINY, "--strategy", "sync", "--iterations", 3, "--phases", "save", "--keep-data")
STRICT = ("--budget", "save_s<=1h", "--strict")


def written(cli, *options):
    return cli(*WRITE, *options, "-o", "w.json", "--json").json["cases"][0]["location"]


def warnings_of(cli, *files):
    shown = cli("report", *files, "--json").json
    [write] = [r for r in (shown if isinstance(shown, list) else [shown]) if r["command"] == "run"]
    return {warning["code"] for warning in write["cases"][0]["warnings"]}


@pytest.mark.parametrize("gone", [(1, 2, 3), (2, 3, 4), (1, 2, 3, 4)], ids=str)
def test_deleted_checkpoints_fail_the_restore_and_the_gate(cli, target, gone):
    location = written(cli, *flags(target))
    with store_at(target) as store:
        store.delete([k for k in contents(target) if any(f"step-{n:06}/" in k for n in gone)])
    done = cli("restore", location, *reach(target), "--all-steps", "-o", "r.json", code=4)
    assert f"steps {', '.join(map(str, gone))} were committed and kept" in done.errors[0]
    assert "data was lost" in cli("gate", "w.json", "r.json", *STRICT, code=1).stdout


def test_no_older_step_stands_in_for_a_newest_one_that_is_lost(cli):
    location = written(cli)
    Path(location, "step-000004/manifest.json").unlink()
    done = cli("restore", location, code=4)
    assert "step 4 was committed and kept" in done.errors[0] and "skipped" not in done.stderr
    cli("restore", location, "--from-step", 3)


def test_what_retention_removed_is_not_lost(cli):
    location = written(cli, "--keep-last", 2, "--rounds", 2)
    read = cli("restore", location, "--all-steps", "-o", "r.json", "--json").json["cases"][0]
    assert [load["step"] for load in read["loads"]] == [7, 8]
    cli("gate", "w.json", "r.json", *STRICT)


def test_without_its_list_a_case_still_shows_the_gaps_below_its_newest_step(cli):
    location = shutil.move(written(cli), cli.folder / "alone")
    shutil.rmtree(f"{location}/step-000002")
    assert "step 2 was" in cli("restore", location, "--all-steps", code=4).errors[0]


def test_a_partial_read_leaves_the_write_phase_unverified(cli):
    cli("restore", written(cli), "-o", "r.json")
    assert "unverified" in warnings_of(cli, "w.json", "r.json")
    assert "some of its saves" in cli("gate", "w.json", "r.json", *STRICT, code=1).stdout


def test_a_moved_folder_is_joined_and_a_copy_is_not(cli):
    location = Path(written(cli, "--target", "a"))
    shutil.copytree(cli.folder / "a", cli.folder / "b")
    (cli.folder / "a").rename(cli.folder / "moved")
    for place in ("b", "moved"):
        there = cli.folder / place / location.parent.name / location.name
        cli("restore", there, "--all-steps", "-o", f"{place}.json")
    assert "unverified" in warnings_of(cli, "w.json", "b.json")
    assert "unverified" not in warnings_of(cli, "w.json", "moved.json")


def test_loads_at_another_address_are_not_credited_to_the_store_that_wrote(cli, s3):
    with behind_link(s3) as other:
        location = written(cli, *flags(other))
        cli("restore", location, *reach(other), "--all-steps", "-o", "same.json")
    cli("restore", location, *reach(s3), "--all-steps", "-o", "other.json")
    assert "unverified" in warnings_of(cli, "w.json", "other.json")
    assert "unverified" not in warnings_of(cli, "w.json", "same.json")


def test_a_drill_whose_newest_checkpoint_is_gone_says_so_and_exits_4(cli):
    schedule = ("--steps", 6, "--save-every", 2, "--crash-at", 5, "--max-restarts", 0)
    location = cli("drill", *TINY, *schedule, "--json", code=3).json["cases"][0]["location"]
    shutil.rmtree(f"{location}/step-000004")
    [case] = cli("drill", "--resume", location, "--json", code=4).json["cases"]
    assert "step 4 was committed and kept" in case["error"] and case["drill"]["first_step"] == 2


def test_a_restore_of_the_newest_step_fails_for_older_ones_that_are_lost(cli):
    location = written(cli)
    shutil.rmtree(f"{location}/step-000002")
    [case] = cli("restore", location, "--json", code=4).json["cases"]
    assert "step 2 was" in case["error"] and [load["step"] for load in case["loads"]] == [4]


def test_a_case_whose_whole_folder_is_gone_is_lost(cli):
    shutil.rmtree(location := Path(written(cli)))
    assert "data was lost" in cli("restore", location.parent, "--all-steps", code=4).errors[0]


def test_a_resumed_drill_reports_older_losses_and_does_not_erase_them(cli):
    schedule = ("--steps", 6, "--save-every", 2, "--keep-data")
    location = cli("drill", *TINY, *schedule, "--json").json["cases"][0]["location"]
    shutil.rmtree(f"{location}/step-000002")
    again = cli("drill", "--resume", location, "--steps", 8, "--keep-data", code=4)
    assert "step 2 was" in again.errors[0]
    assert "step 2 was" in cli("restore", location, "--all-steps", code=4).errors[0]
