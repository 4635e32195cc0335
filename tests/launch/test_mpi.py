"""Real Open MPI and MPICH jobs, on one host and on two."""

import json

import pytest

from ckptbench.errors import UsageError
from ckptbench.launch.allocation import find_membership
from tests.support.command import ONCE, TINY
from tests.support.hosts import BIN
from tests.support.needs import program, thorough

RUN = ("run", *TINY, *ONCE, "--strategy", "sync")
OPEN_MPI = ("--allow-run-as-root", "--oversubscribe", "--bind-to", "none", "-np", 2)


def the_hosts(cli):
    [path] = cli.folder.glob("results/*.json")
    result = json.loads(path.read_text())
    assert result["environment"]["launcher"] == "mpi" and result["status"] == "ok"
    return [rank["host"] for rank in result["cases"][0]["ranks"]]


@pytest.mark.thorough
def test_mpirun_on_one_host_gives_one_result(cli, hosts):
    cli(*RUN, under=(*hosts[0].under(cli.folder), program("mpirun.openmpi"), *OPEN_MPI))
    assert the_hosts(cli) == ["alpha", "alpha"]


@pytest.mark.parametrize("kind", ["open-mpi", thorough("mpich")])
def test_two_hosts_give_one_result_though_mpirun_starts_on_the_second(cli, hosts, kind):
    with hosts[0].remote_shell(cli.folder) as ssh:
        launcher = {
            "open-mpi": (program("mpirun.openmpi"), *OPEN_MPI, "--mca", "plm_rsh_agent", ssh),
            "mpich": (f"{BIN}/mpiexec", "-launcher", "rsh", "-launcher-exec", ssh, "-n", 2),
        }[kind]
        order = ("--mca", "rmaps", "seq", "--host") if kind == "open-mpi" else ("-hosts",)
        cli(*RUN, under=(*hosts[1].under(cli.folder), *launcher, *order, "alpha,beta"))
    assert the_hosts(cli) == ["alpha", "beta"]


def test_mpi_inside_a_slurm_step_wins_and_sruns_own_pmi_does_not():
    step = {"SLURM_PROCID": "1", "SLURM_NTASKS": "2", "SLURM_STEP_NODELIST": "a,b"}
    pmi = {"PMI_RANK": "5", "PMI_SIZE": "16", "MASTER_ADDR": "a"}
    assert find_membership("auto", step | pmi).launcher == "slurm"
    assert find_membership("auto", step | pmi | {"MPI_LOCALNRANKS": "8"}).rank == 5
    assert find_membership("auto", {"PMI_RANK": "0", "PMI_SIZE": "1"}) is None


@pytest.mark.parametrize(
    "env",
    [
        {"PALS_RANKID": "0"},
        {"FLUX_TASK_RANK": "1", "FLUX_JOB_SIZE": "4"},
        {"RANK": "0", "WORLD_SIZE": "2"},
        {"PMI_RANK": "0", "PMI_SIZE": "2"},
    ],
)
def test_a_launcher_that_cannot_be_joined_is_refused(env):
    with pytest.raises(UsageError, match="MASTER_ADDR"):
        find_membership("auto", env)
    assert find_membership("local", env) is None
