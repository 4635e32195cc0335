import shlex
from pathlib import Path

import boto3
import pytest

from tests.support.command import MODEL, ONCE, TINY
from tests.support.needs import thorough
from tests.support.servers import contents, flags, open_uploads, reach, store_at, through_fsspec
from tests.support.soak import soak

PARTS = ("--workload", "gb", "--size-per-rank", "11MiB", "--part-size", "5MiB", "--step-time", 0)


def drill(cli, *options, code=0):
    [case] = cli("drill", *options, "--json", code=code).json["cases"]
    return case, case["drill"]


def resumed(outcome):
    return [fault["resumed_from_step"] for fault in outcome["faults"]]


def test_a_crash_resumes_from_the_last_checkpoint_and_ends_as_a_run_with_no_fault(cli):
    options = (*TINY, "--steps", 20, "--save-every", 10, "--seed", 1, "--keep-data")
    crashed, outcome = drill(cli, *options, "--crash-at", 16, "--max-restarts", 1, "-o", "a.json")
    [fault] = outcome["faults"]
    assert (outcome["final_step"], outcome["restarts"], outcome["verified"]) == (20, 1, True)
    assert (fault["step"], fault["resumed_from_step"], fault["steps_lost"]) == (16, 10, 6)
    assert fault["recovery_s"] > fault["detect_s"] + fault["restart_s"] + fault["load_s"]
    assert outcome["goodput"] == pytest.approx(outcome["useful_s"] / outcome["wall_s"])
    assert outcome["wall_s"] > fault["recovery_s"]

    calm, outcome = drill(cli, *options, "-o", "b.json")
    last = "step-000020/rank-00001/large-00000.safetensors"
    assert outcome["faults"] == []
    assert Path(crashed["location"], last).read_bytes() == Path(calm["location"], last).read_bytes()

    assert "kill at 16" in cli("report", "a.json", "--format", "html").stdout
    assert "recovery_s" in cli("compare", "a.json", "b.json").stdout
    assert "crash-at was" in cli("gate", "a.json", "--baseline", "b.json", code=2).stderr
    cli("gate", "a.json", "--budget", "goodput>=99%", code=1)


@pytest.mark.parametrize(
    ("engine", "strategy", "fault", "when"),
    [
        ("native", "async", "kill", "mid-save"),
        ("native", "async-process", "hang", "mid-save"),
        thorough("torch", "staged", "exception", "mid-save"),
        thorough("dcp", "async-process", "kill", "mid-save"),
        ("dcp", "async-overlap", "exception", "before-commit"),
    ],
)
def test_a_save_that_a_fault_cuts_short_is_passed_over(cli, s3, engine, strategy, fault, when):
    method = ("--engine", engine, "--strategy", strategy, "--fault", fault, "--when", when)
    schedule = ("--steps", 20, "--save-every", 10, "--crash-at", 20)
    schedule += ("--hang-timeout", 9) if fault == "hang" else ()
    _, outcome = drill(cli, *flags(s3), *PARTS, *method, *schedule)
    [met] = outcome["faults"]
    assert (met["resumed_from_step"], outcome["final_step"], met["planned"]) == (10, 20, True)
    assert met["left"]["committed_steps"] == [10]
    assert met["left"]["open_uploads"] if when == "mid-save" else met["left"]["torn_files"] == 3
    assert fault != "hang" or met["detect_s"] > 3
    assert contents(s3) == {} and open_uploads(s3) == []


@pytest.mark.parametrize("name", ["local", thorough("s3"), thorough("fsspec")])
def test_when_restarts_run_out_the_printed_command_finishes(cli, request, name):
    store = request.getfixturevalue("local" if name == "local" else "s3")
    target = through_fsspec(store) if name == "fsspec" else store
    schedule = ("--steps", 10, "--save-every", 1, "--keep-last", 5, "--crash-at", "3,6,8")
    options = (*flags(target), *TINY, *schedule, "--ranks", 8 if name == "local" else 2)
    case, outcome = drill(cli, *options, "--max-restarts", 2, code=3)
    assert resumed(outcome) == [2, 5, None] and case["kept"]
    command = shlex.split(outcome["resume_command"])
    assert command[:4] == ["ckptbench", "drill", "--resume", case["location"]]
    assert not any(
        secret in outcome["resume_command"] for k, secret in target.options.items() if "secret" in k
    )

    _, outcome = drill(cli, *command[2:4], *reach(target), "--keep-data")
    assert (outcome["first_step"], outcome["final_step"], outcome["faults"]) == (7, 10, [])
    if name == "local":
        found = [path.name for path in Path(case["location"]).iterdir()]
    else:
        keys = {f"aws_{k}": v for k, v in store.options.items() if "key" in k}
        bucket, _, prefix = case["location"].removeprefix("s3://").partition("/")
        listing = boto3.client("s3", endpoint_url=store.endpoint_url, **keys).list_objects_v2(
            Bucket=bucket, Prefix=f"{prefix}/", Delimiter="/"
        )
        found = [entry["Prefix"].split("/")[-2] for entry in listing["CommonPrefixes"]]
    assert sorted(found) == [f"step-{step:06}" for step in range(6, 11)]


def test_with_no_checkpoint_it_starts_from_step_0(cli):
    """To name a rank asks for a fault, too."""
    _, outcome = drill(cli, *TINY, "--steps", 4, "--save-every", 4, "--crash-rank", 0)
    assert (resumed(outcome), outcome["final_step"]) == ([0], 4)


def test_a_corrupt_checkpoint_falls_back_finishes_and_stays_as_evidence(cli, s3):
    schedule = ("--steps", 8, "--save-every", 2, "--crash-at", 7, "--max-restarts", 0)
    case, _ = drill(cli, *flags(s3), *TINY, *schedule, "--keep-last", 3, code=3)
    files = sorted(key for key in contents(s3) if "rank-00001" in key)
    with store_at(s3) as store:
        store.backend.delete([files[2]])
        store.backend.put(files[1], memoryview(store.read_bytes(files[1])[:-9] + bytes(9)))
    case, outcome = drill(cli, "--resume", case["location"], *reach(s3), code=4)
    assert (outcome["first_step"], outcome["final_step"], outcome["verified"]) == (2, 8, True)
    assert "it is missing" in case["error"] and "differs at byte" in case["error"]
    kept = [key.split("/", 2)[2] for key in contents(s3) if key.endswith("manifest.json")]
    steps = [
        "corrupt-1/step-000006",
        "corrupt-2/step-000004",
        "step-000004",
        "step-000006",
        "step-000008",
    ]
    assert sorted(kept) == [f"{step}/manifest.json" for step in steps]


def test_from_step_starts_a_new_run_and_never_writes_to_the_old(cli, local):
    options = (*flags(local), *MODEL, "--iterations", 2, "--strategy", "sync", "--keep-data")
    [old] = cli("run", *options, "--json").json["cases"]
    before = contents(local)
    schedule = ("--steps", 6, "--save-every", 3, "--crash-at", "3,5")
    case, outcome = drill(cli, "--resume", old["location"], "--from-step", 2, *schedule)
    assert case["config"]["seed"] == old["config"]["seed"]
    assert (outcome["first_step"], resumed(outcome), outcome["final_step"]) == (2, [2, 3], 6)
    assert case["location"] != old["location"] and contents(local) == before
    assert "differs" in cli("drill", "--resume", old["location"], "--ranks", 3, code=2).errors[0]


def test_a_location_that_is_in_use_is_refused_and_a_run_beside_it_is_warned(cli, local):
    running = cli.start("drill", *flags(local), *TINY, "--steps", 10**6, "--keep-last", 1)
    running.wait_for("save 10:")
    [location] = Path(local.place).glob("*/local-*")
    assert "is in use" in cli("drill", "--resume", location, code=2).errors[0]
    assert "(shared-target)" in cli("run", *flags(local), *TINY, *ONCE, "--strategy", "sync").stderr


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("--crash-at 30", "past --steps 20"),
        ("--crash-at 7 --when mid-save", "saves nothing"),
        ("--strategy sync,async", "one case"),
        ("--crash-rank 2 --device cpu", "the ranks are 0 to 1"),
        ("--resume nowhere", "no checkpoint"),
    ],
)
def test_a_schedule_that_cannot_hold_is_refused(cli, options, cause):
    assert cause in cli("drill", *options.split(), code=2).errors[0]


@pytest.mark.parametrize(
    ("name", "strategy"), [("local", "async-process"), thorough("s3", "async")]
)
def test_random_kills_lose_no_checkpoint_and_resume_from_no_torn_one(cli, request, name, strategy):
    soak(cli, request.getfixturevalue(name), strategy, kills=3, seed=1)
