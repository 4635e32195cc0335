import pytest

from ckptbench.planning.cases import Capacity, Planner
from ckptbench.planning.request import parse_request, run_options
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


@pytest.mark.parametrize(
    "work",
    [
        ("--workload", "llama-tiny", "--scale", 0.01, "--layout", "ddp", "--ranks", 8),
        ("--workload", "llama-tiny", "--scale", 0.01, "--tp", 2, "--replicas", 2, "--ranks", 4),
        ("--workload", "llama-tiny", "--scale", 0.01, "--world-size", 8, "--replicas", 4),
        ("--workload", "mlperf-8b", "--scale", 1e-5, "--ranks", 2, "--interval", 0),
    ],
    ids=["ddp", "hybrid", "subset", "mlperf"],
)
def test_the_planned_reads_are_those_that_a_server_counts(cli, s3, work):
    served = []

    def count(request):
        if request.method == "GET" and ".safetensors" in request.url:
            served.append(len((answer := request.forward()).body))
            return answer
        return None

    with proxied(s3, count) as proxy:
        options = (*flags(proxy.target), *work, "--iterations", 2, "--strategy", "sync")
        [case] = cli("plan", *options, "--json").json["cases"]
        cli("run", *options)
    assert case["traffic"]["read_bytes"] == pytest.approx(sum(served), rel=0.15)


@pytest.mark.parametrize("command", ["plan", "run"])
def test_a_whole_job_past_the_limit_on_files_is_refused_at_once(cli, command):
    options = ("--workload", "kb", "--stream", "--whole-job", "--world-size", 100_000, "--ranks", 2)
    assert "100,000,000 files are past the limit" in cli(command, *options, code=2).errors[0]


def schedules(**options):
    planner = Planner(parse_request({"ranks": 2, "scale": 1e-5, **options}, run_options()))
    configs = [case.config for case in planner.plan(Capacity()).cases]
    return [(c.workload, c.strategy, c.iterations, c.warmup, c.interval_s) for c in configs]


def test_an_mlperf_preset_has_mlperfs_schedule_until_an_option_says_otherwise():
    """MLPerf Storage's configs write 10 checkpoints 5 s apart, and read 10."""
    assert schedules(workload="mlperf-70b,llama-tiny") == [
        ("mlperf-70b", "sync", 10, 0, 5),
        ("llama-tiny", "sync", 5, 1, None),
        ("llama-tiny", "async", 5, 1, None),
    ]
    assert schedules(workload="MLPerf_8B", strategy="async", iterations=3) == [
        ("mlperf-8b", "async", 3, 0, 5)
    ]
    assert {each[-1] for each in schedules(workload="mlperf-8b", duration="1h")} == {None}


def test_every_report_of_an_mlperf_preset_says_that_it_is_no_submission(cli):
    work = ("--workload", "mlperf-8b", "--scale", 1e-5, "--ranks", 1, "--interval", 0)
    outputs = ("r.json", "r.md", "r.html")
    texts = [cli("run", *work, "--iterations", 1, *(f"--output={name}" for name in outputs)).stdout]
    texts += [(cli.folder / name).read_text() for name in outputs]
    texts.append(cli("gate", "r.json", "--budget", "save_s<=1h").stdout)
    texts.append(cli("advise", "r.json", "--gpus", 8, "--gpus-per-host", 8).stdout)
    assert ["no official MLPerf submission" in text for text in texts] == [True] * 6
