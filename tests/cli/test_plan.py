import pytest

from tests.support.proxy import proxied
from tests.support.servers import flags

KIB, MIB, GIB = 2**10, 2**20, 2**30
PRESETS = {
    "kb": (1000, 4000 * KIB),
    "mb": (64, 256 * MIB),
    "gb": (1, GIB),
    "mixed": (22, 10 * KIB + 138 * MIB),
    "ray-release": (22, 10 * KIB + 10 * MIB + 2 * GIB),
}


def test_the_presets_have_their_files_and_bytes(cli):
    options = ("--workload", ",".join(PRESETS), "--ranks", 3, "--strategy", "sync", "--json")
    cases = cli("plan", *options).json["cases"]
    planned = {c["config"]["workload"]: (c["files"] / 3, c["payload_bytes"] / 3) for c in cases}
    assert planned == PRESETS
    assert {w["name"] for w in cli("workloads", "--json").json["workloads"]} >= set(PRESETS)
    assert "ray-release" in cli("workloads").stdout


def test_plan_shows_the_peak_and_touches_no_storage(cli, s3):
    with proxied(s3) as proxy:
        options = ("--workload", "gb", "--ranks", 2, "--keep-last", 2, "--target", "absent")
        stdout = cli("plan", *flags(proxy.target), *options).stdout
    assert "6 GiB at the peak, for 3 checkpoints" in stdout
    assert proxy.seen == [] and not list(cli.folder.glob("[!.]*"))


@pytest.mark.parametrize("arguments", [["--help"], ["--version"], ["run", "--help"], ["plan"]])
def test_light_commands_import_nothing_heavy(cli, arguments):
    imported = cli(*arguments, env={"PYTHONPROFILEIMPORTTIME": "1"}).stderr.split()
    assert "typer" in imported
    assert not {"torch", "pandas", "boto3", "numpy", "google.cloud.storage"} & set(imported)
