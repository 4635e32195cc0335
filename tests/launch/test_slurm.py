"""Debian's real Slurm, on two hosts."""

import json
import os
import subprocess

import pytest

from ckptbench.errors import UsageError
from ckptbench.launch.allocation import find_membership, first_host
from tests.support.command import ONCE, ROOT, TINY
from tests.support.hosts import BIN

SCRIPT = ROOT / "docs/examples/slurm.sbatch"
STEP = {"SLURM_PROCID": "3", "SLURM_NTASKS": "8", "SLURM_STEP_ID": "0", "SLURM_JOB_ID": "7"}
STEP |= {"SLURM_STEP_NODELIST": "gpu[07-09,12],login"}


def test_srun_runs_a_drill_and_the_manuals_script_and_fails_as_one(cli, hosts, unshared, slurm):
    def srun(*arguments, code=0):
        under = (*hosts[1].under(cli.folder), "srun", "--nodes=2", "--ntasks=2")
        return cli(*arguments, *TINY, "--json", under=under, env=slurm, code=code)

    drill = srun("drill", "--steps", 4, "--save-every", 2, "--crash-at", 3).json["cases"][0][
        "drill"
    ]
    assert (drill["final_step"], drill["restarts"]) == (4, 1)
    small = ("--ntasks-per-node=1", "--cpus-per-task=1", "--gpus-per-node=0", "--mem=1")
    script = (*hosts[1].under(cli.folder), "sbatch", "--wait", *small, SCRIPT)
    env = os.environ | slurm | {"PATH": f"{BIN}:{os.environ['PATH']}"}
    subprocess.run(list(map(str, (*script, *TINY, *ONCE))), env=env, check=True)
    result = json.loads(next(cli.folder.glob("ckptbench-*.json")).read_text())
    assert result["environment"]["launcher"] == "slurm"
    assert [rank["host"] for rank in result["cases"][0]["ranks"]] == ["alpha", "beta"]
    assert srun("run", "--target", unshared, code=2).stderr.count("Exited with exit code 2") == 2


def test_a_step_is_joined_and_a_batch_script_or_a_shell_is_not():
    place = find_membership("auto", STEP)
    assert (place.rank, place.size, place.master, place.one_host) == (3, 8, "gpu07", False)
    assert find_membership("auto", {"SLURM_PROCID": "0", "SLURM_NTASKS": "8"}) is None
    assert find_membership("auto", STEP | {"SLURM_STEP_ID": "4294967290"}) is None
    assert find_membership("local", STEP) is None
    with pytest.raises(UsageError, match="srun ckptbench"):
        find_membership("slurm", {})


@pytest.mark.parametrize(
    ("hosts", "first"), [("a", "a"), ("a,b", "a"), ("r[1-2]n[08,9],x", "r1n08")]
)
def test_the_first_host_of_a_list(hosts, first):
    assert first_host(hosts) == first
