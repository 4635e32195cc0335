"""Real jobs of each stack, beside their own timers and the bytes on the disk.

`make benchmark ARGS=record` holds the stall to 5%, on a machine that does nothing else.
"""

import sys

import pytest

from benchmarks.record import own_times_s
from tests.support import servers
from tests.support.jobs import JOBS, TWO_RANKS, bytes_in, codes, message, recorded
from tests.support.needs import thorough

pytestmark = pytest.mark.usefixtures("on_disk")
PYTHON = (sys.executable,)


def run(cli, launcher, job, *options, folder="out", **how):
    timer = cli.folder / "timer"
    timer.unlink(missing_ok=True)
    command = (*launcher, JOBS / f"{job}_job.py", folder, "--timer", timer, *options)
    done, case = recorded(cli, *command, **how)
    own_s = own_times_s(timer, "save")
    assert len(case["saves"]) == len(own_s) > 0, done.stderr
    assert all(save["stall_s"] > 0 for save in case["saves"])
    assert "partly-recorded" not in codes(case), done.stderr
    return done, case


def assert_sizes(case, *paths):
    assert case["saves"][-1]["stored_bytes"] == pytest.approx(bytes_in(*paths), rel=0.01)


def test_trainer_with_its_faults_and_then_mended_and_resumed(cli):
    done, case = run(cli, TWO_RANKS, "trainer", "--keep", 1, "--export")
    assert "Your job (Trainer, 2 ranks) loses" in done.stderr
    assert "Rank 0 writes all of it." in done.stderr
    assert [save["step"] for save in case["saves"]] == [4, 8, 12]
    assert codes(case) == {"engine-unsynced", "deleted-too-early", "one-writer"}
    assert "save_total_limit=2" in message(case, "deleted-too-early")
    last = cli.folder / "out/checkpoint-12"
    assert case["payload_bytes"] == pytest.approx(bytes_in(last), rel=0.001)
    assert (case["config"]["engine"], len(case["exports"])) == ("trainer", 1)
    files = {content["file"]: content["tensors"] for content in case["job"]["contents"]}
    assert ["lm_head.weight", "float32", [1000, 256], False] in files["model.safetensors"]

    mended = ("--keep", 2, "--sync", "--steps", 25, "--evaluation-s", 1)
    done, case = run(cli, PYTHON, "trainer", *mended)
    assert codes(case) == set() and "A restart took" in done.stderr
    assert [save["step"] for save in case["saves"]] == [16, 20, 24, 25]
    assert case["files"] == len(list((cli.folder / "out/checkpoint-24").iterdir()))
    for save in case["saves"][:3]:
        assert save["recorded"]["evaluation_s"] >= 1
        assert save["save_s"] and save["recorded"]["phases"]["syncing"] > 0
        assert save["unsynced_bytes"] == 0


def test_lightning_writes_twice_and_then_resumes_with_a_link_in_the_background(cli):
    _, case = run(cli, PYTHON, "lightning", "--last", "copy")
    assert codes(case) == {"engine-unsynced", "deleted-too-early", "written-twice"}
    assert "`DurableIO`" in message(case, "written-twice")
    assert_sizes(case, cli.folder / "out")
    assert case["payload_bytes"] == pytest.approx(bytes_in(cli.folder / "out/last.ckpt"), rel=0.01)
    assert {"serialising", "writing", "deleting"} <= case["saves"][1]["recorded"]["phases"].keys()

    options = ("--last", "link", "--keep-all", "--background", "--steps", 20)
    _, case = run(cli, PYTHON, "lightning", *options)
    assert codes(case) == {"engine-unsynced"} and len(case["loads"]) == 1
    assert case["config"]["strategy"] == "async"
    assert_sizes(case, cli.folder / "out/epoch=0-step=20.ckpt")


def test_lightning_on_a_url_saves_from_inside_its_evaluation(cli, s3):
    env = {
        "AWS_ENDPOINT_URL": s3.endpoint_url,
        "AWS_ACCESS_KEY_ID": s3.options["access_key_id"],
        "AWS_SECRET_ACCESS_KEY": s3.options["secret_access_key"],
    }
    options = ("--evaluation-s", 1, "--steps", 9, "--keep-all")
    _, case = run(cli, PYTHON, "lightning", *options, folder=s3.place, env=env)
    sizes = sorted(servers.contents(s3).values())
    assert sorted(save["stored_bytes"] for save in case["saves"]) == sizes
    assert (case["config"]["backend"], case["location"], codes(case)) == ("s3", s3.place, set())
    for save in case["saves"]:
        assert save["recorded"]["evaluation_s"] >= 1
        assert save["save_s"] == pytest.approx(save["recorded"]["written_s"])


def test_dcp_with_threads_and_then_resumed_in_the_background(cli):
    done, case = run(cli, TWO_RANKS, "fsdp", "--threads", 2)
    assert "(DCP, 2 ranks)" in done.stderr and "share the writing evenly" in done.stderr
    assert (codes(case), case["files"], case["job"]["steps"]) == (set(), 5, 12)
    assert_sizes(case, cli.folder / "out/step-12")
    [content] = case["job"]["contents"]
    assert ["model.0.weight", "float32", [512, 512], True] in content["tensors"]

    resumed = ("--background", "thread", "--resume", 12, "--steps", 20, "--step-s", 0.5)
    _, case = run(cli, TWO_RANKS, "fsdp", *resumed)
    assert (case["config"]["strategy"], len(case["loads"]), codes(case)) == ("async", 1, set())
    assert_sizes(case, cli.folder / "out/step-20")
    assert all(save["save_s"] > save["stall_s"] for save in case["saves"])


def test_dcps_writer_process_is_seen_and_its_slow_start_delays_the_next_save(cli):
    _, case = run(cli, TWO_RANKS, "fsdp", "--background", "process")
    assert (case["config"]["strategy"], case["config"]["ranks"]) == ("async-process", 2)
    assert codes(case) == {"waits-for-previous"}
    assert_sizes(case, cli.folder / "out/step-12")
    assert case["saves"][0]["recorded"]["background_phases"]["syncing"] > 0


@pytest.mark.parametrize("job", [thorough("accelerate")])
def test_accelerate_names_its_own_folders(cli, job):
    run(cli, PYTHON, job)
    _, case = run(cli, PYTHON, job, "--steps", 16)
    assert (case["config"]["engine"], len(case["loads"])) == ("accelerate", 1)
    assert_sizes(case, cli.folder / "out/checkpoints/checkpoint_3")


def test_deepspeed_counts_one_step_for_all_groups_of_parameters(cli):
    _, case = run(cli, TWO_RANKS, "deepspeed")
    assert (case["job"]["steps"], case["loads"], codes(case)) == (12, [], {"engine-unsynced"})
    assert_sizes(case, cli.folder / "out/global_step12")
    _, case = run(cli, TWO_RANKS, "deepspeed", "--steps", 16)
    assert (case["saves"][0]["step"], len(case["loads"])) == (16, 1)


@pytest.mark.thorough
@pytest.mark.parametrize(("writer", "strategy"), [("inline", "sync"), ("process", "async-process")])
def test_deepspeeds_own_writers_are_seen_on_each_rank(cli, writer, strategy):
    job = (JOBS / "deepspeed_job.py", "out", "--steps", 13, "--writer", writer)
    _, case = recorded(cli, *TWO_RANKS, *job)
    assert case["config"]["strategy"] == strategy
    assert codes(case) == {"engine-unsynced", "written-twice"}
    assert 'take "writer" out of "checkpoint"' in message(case, "written-twice")
    assert [save["step"] for save in case["saves"]] == [4, 8, 12]
    last = cli.folder / "out/global_step12"
    assert_sizes(case, last)
    # With this writer, each rank writes the model's file too.
    rank_1s_bytes = bytes_in(*last.glob("zero_pp_rank_1_*"), *last.glob("*_model_states.pt"))
    assert case["saves"][-1]["ranks"][1]["stored_bytes"] == rank_1s_bytes > 0
    assert ("background" in case["saves"][0]["recorded"]["phases"]) == (writer == "process")


@pytest.mark.thorough
def test_megatron_in_the_foreground_and_then_resumed_in_the_background(cli):
    _, case = run(cli, TWO_RANKS, "megatron")
    assert (case["config"]["engine"], codes(case)) == ("megatron", set())
    assert_sizes(case, cli.folder / "out/step-12")
    _, case = run(cli, TWO_RANKS, "megatron", "--background", "--resume", 12, "--steps", 24)
    assert (case["config"]["strategy"], len(case["loads"])) == ("async", 1)
    assert_sizes(case, cli.folder / "out/step-24")
    assert all(save["save_s"] for save in case["saves"])
