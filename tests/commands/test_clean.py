import os
import shutil
from pathlib import Path

from tests.support.command import ONCE, TINY
from tests.support.servers import contents, flags, reach, store_at


def states(done):
    return {run["state"]: run["removed"] for run in done.json["runs"]}


def test_clean_lists_first_and_spares_live_runs_kept_runs_and_other_files(cli, target):
    def clean(*options):
        return cli("clean", target.place, *reach(target), "--json", *options)

    mine = {"notes.txt": 4, "ckptbench-mine/step-000001/manifest.json": 4}
    with store_at(target) as store:
        for key in mine:
            store.backend.put(key, memoryview(b"mine"))
    cli("run", *flags(target), *TINY, *ONCE, "--strategy", "sync", "--keep-data")
    running = cli.start("run", *flags(target), *TINY, "--iterations", 50, "--interval", "1s")
    running.wait_for("warm-up 1:")
    assert states(clean("--yes")) == {"kept": False, "live": False}
    running.popen.kill()
    running.assert_nothing_left()
    before = contents(target)
    assert states(clean()) == {"kept": False, "abandoned": False}
    assert contents(target) == before
    assert states(clean("--yes")) == {"kept": False, "abandoned": True}
    assert states(clean("--yes", "--all")) == {"kept": True}
    assert contents(target) == mine


def test_clean_follows_no_link_and_spares_a_renamed_copy(cli, local, tmp_path):
    options = (*flags(local), *TINY, *ONCE, "--strategy", "sync", "--keep-data", "--json")
    run = Path(cli("run", *options).json["cases"][0]["location"]).parent
    golden = Path(shutil.copytree(run, run.with_name("ckptbench-golden")))
    (run / "link").symlink_to(golden)
    before = sorted(golden.rglob("*"))
    assert "removed" in cli("clean", run, "--all", "--yes").stdout
    assert "No runs" in cli("clean", local.place, "--all", "--yes").stdout
    assert os.listdir(local.place) == [golden.name] and sorted(golden.rglob("*")) == before
