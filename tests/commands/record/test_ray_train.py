"""Ray Train, on a Ray of its own and on a cluster that is already running."""

import os
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from benchmarks.record import own_times_s
from tests.advice.running import printed_code, reaching
from tests.commands.record.test_libraries import with_advice
from tests.launch.test_ray import QUIET
from tests.support.command import wait_until
from tests.support.hosts import BIN
from tests.support.jobs import JOBS, bytes_in, codes, message, recorded
from tests.support.stackjobs import QUIET_RAY

pytestmark = pytest.mark.xdist_group("ray")
JOB = (sys.executable, JOBS / "ray_job.py")


@pytest.fixture
def quiet():
    with tempfile.TemporaryDirectory(prefix="ray", ignore_cleanup_errors=True) as home:
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        yield QUIET_RAY | QUIET | {"HOME": home, "RAY_TMPDIR": home}


def test_two_workers_that_upload_one_key_count_once_and_a_resume_is_seen(cli, s3, quiet):
    place = f"{s3.place}?endpoint_override={s3.endpoint_url}&region=us-east-1"
    shape = ("--workers", 2, "--every-rank", "--step-s", 0.05, "--timer", cli.folder / "timer")
    _, case = recorded(cli, *JOB, place, *shape, "--steps", 10, env=quiet | reaching(s3))
    assert (case["config"]["engine"], case["config"]["ranks"]) == ("ray-train", 2)
    assert case["location"] == f"{s3.place}/run" and codes(case) == {"written-twice"}
    assert "`checkpoint=None` on the others" in message(case, "written-twice")
    for save, own_s in zip(case["saves"], own_times_s(cli.folder / "timer", "save"), strict=True):
        assert save["stored_bytes"] == pytest.approx(12 * 2**20, rel=0.01)
        assert own_s / 2 < save["stall_s"] <= own_s


@pytest.mark.thorough
def test_a_background_upload_and_the_download_of_a_resume(cli, s3, quiet):
    place = f"{s3.place}?endpoint_override={s3.endpoint_url}&region=us-east-1"
    for steps in (10, 18):
        shape = ("--workers", 2, "--background", "--step-s", 0.2, "--steps", steps)
        _, case = recorded(cli, *JOB, place, *shape, env=quiet | reaching(s3))
        assert (case["config"]["strategy"], len(case["saves"])) == ("async", 2)
        assert case["payload_bytes"] == pytest.approx(12 * 2**20, rel=0.01)
        assert all(save["save_s"] for save in case["saves"])
    assert case["summary"]["restart_s"] and not case["job"]["starts"][0]["restart"]["base_s"]


@pytest.mark.thorough
def test_a_running_cluster_is_reached_and_the_printed_fix_syncs(cli, quiet, on_disk):
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{(port := free.getsockname()[1])}"
    sizes = ("--num-cpus=2", f"--object-store-memory={100 * 2**20}", "--include-dashboard=false")
    start = [f"{BIN}/ray", "start", "--head", f"--port={port}", "--block", *sizes]
    start.append("--node-ip-address=127.0.0.1")
    log, out = cli.folder / "ray.log", cli.folder / "out"
    env = os.environ | quiet | {"PYTHONUNBUFFERED": "1"}
    with (
        log.open("w") as file,
        subprocess.Popen(start, env=env, stdout=file, stderr=file) as cluster,
    ):
        try:
            wait_until(lambda: "Ray runtime started" in log.read_text(), 120)
            done, case = recorded(cli, *JOB, out, "--address", address, "--steps", 9, env=quiet)
            assert case["location"] == f"{out}/run" and codes(case) == {"engine-unsynced"}
            assert 2 * case["payload_bytes"] == bytes_in(*out.glob("run/checkpoint_2*"))
            job = with_advice(cli, "ray", printed_code(done.stderr.partition("The code for")[2]))
            how = ("--address", address, "--steps", 9, "--name", "fixed")
            _, case = recorded(cli, sys.executable, job, out, *how, env=quiet)
            assert len(case["saves"]) == 2 and codes(case) == set()
        finally:
            cluster.terminate()


@pytest.mark.thorough
@pytest.mark.parametrize("habit", [(), ("--no-optimizer",)])
def test_the_drill_tells_a_sound_resume_from_one_without_the_optimizer(cli, quiet, habit):
    command = (*JOB, "{folder}", "--steps", 24, "--step-s", 0.5, *habit)
    words = ("drill", "--json", "--target", "target", "--when", "step", "--", *command)
    [case] = cli(*words, env=quiet, code=4 if habit else 0).json["cases"]
    [fault] = case["drill"]["faults"]
    assert fault["outcome"] == ("wrong-state" if habit else "resumed")
    assert not habit or "`optimizer.state_dict()` too" in fault["cure"]
