import operator
import re
from datetime import datetime
from pathlib import Path

from tests.support.command import ONCE, ROOT, TINY

SYNC = (*TINY, "--strategy", "sync")
BUDGET = ("--budget", "save_s<=1h")


def test_a_write_phase_reads_nothing_and_joins_its_read_phase(cli):
    options = ("--iterations", 2, "--phases", "save", "--keep-data", "-o", "w.json")
    [case] = cli("run", *SYNC, *options, "--json").json["cases"]
    assert not case["loads"] and not any(piece["read_bytes"] for piece in case["series"])
    assert "no byte is verified" in cli("gate", "w.json", *BUDGET).stdout
    assert "never read back" in cli("gate", "w.json", *BUDGET, "--strict", code=1).stdout
    assert "`restore`" in cli("advise", "w.json", "--gpus", 8, code=2).stderr

    [read] = cli("restore", case["location"], "--all-steps", "-o", "r.json", "--json").json["cases"]
    assert [load["step"] for load in read["loads"]] == [1, 2, 3]
    [joined] = cli("report", "r.json", "w.json", "--json").json["cases"]
    assert (len(joined["saves"]), len(joined["loads"])) == (3, 3)
    assert "unverified" not in [warning["code"] for warning in joined["warnings"]]
    cli("gate", "w.json", "r.json", *BUDGET, "--budget", "load_max_s<=1h", "--strict")
    cli("advise", "w.json", "r.json", "--gpus", 8, "--gpus-per-host", 2, "--checkpoint-size", "1GB")

    next(Path(case["location"]).glob("step-000002/*/*")).write_bytes(b"")
    cli("restore", case["location"], "--all-steps", "-o", "bad.json", code=4)
    assert "bad file" in cli("gate", "w.json", "bad.json", *BUDGET, code=1).stdout


def test_the_command_between_runs_once_untimed_and_is_stored_nowhere(cli):
    command = "sleep 1; find . -name manifest.json | wc -l >> flush.log"
    done = cli("run", *SYNC, "--iterations", 2, "--between", command, "--keep-data", "--json")
    [case] = done.json["cases"]
    moments = (
        datetime.fromisoformat(case[k][n]["started_at"]) for k, n in (("loads", 0), ("saves", 2))
    )
    assert operator.sub(*moments).total_seconds() > 1
    cli("restore", case["location"])
    assert (cli.folder / "flush.log").read_text() == "3\n"
    manifest = next(Path(case["location"]).glob("*/manifest.json")).read_text()
    assert "flush.log" not in manifest + done.stdout


def test_a_failure_of_that_command_fails_the_run_and_its_output_is_only_shown(cli):
    command = "echo denied for token $((6000 * 7000)) >&2; exit 7"
    done = cli("run", *SYNC, *ONCE, "--between", command, "-o", "r.json", code=3)
    assert done.errors[0].endswith("--between exited with code 7")
    assert "token 42000000" in done.stderr
    assert "token 42000000" not in (cli.folder / "r.json").read_text()


def test_the_manuals_acceptance_test_passes_and_fails_by_its_contract(cli):
    page = ROOT / "docs/guides/acceptance.md"
    contract = re.findall(r"^```toml\n(.*?)^```", page.read_text(), re.M | re.S)[0]
    run, gate = (
        line.split()[1:]
        for line in re.findall(r"^ckptbench .*contract.toml.*", page.read_text(), re.M)[:2]
    )
    (cli.folder / "contract.toml").write_text(contract)
    cli(*run, "--target", ".", "--ranks", 2, "--scale", "1e-5", "--duration", "1s")
    failed = cli(*gate, code=1).stdout
    assert re.search(r"steady_save_mb_s .* failed", failed) and re.search(
        r"save_max_s .* pass", failed
    )
    (cli.folder / "contract.toml").write_text(re.sub(r">=\w+/s", ">=1kB/s", contract))
    assert cli(*gate).stdout.startswith("The gate passed")
