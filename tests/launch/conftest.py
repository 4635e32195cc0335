import pytest

from tests.support.command import wait_until
from tests.support.hosts import two_hosts
from tests.support.needs import program

SLURM_CONFIG = """\
ClusterName=test
SlurmctldHost=alpha
AuthType=auth/none
CredType=cred/none
SlurmUser=root
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SlurmdParameters=config_overrides
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool-%n
SlurmctldPidFile={folder}/ctld.pid
SlurmdPidFile={folder}/%n.pid
SlurmctldLogFile={folder}/ctld.log
SlurmdLogFile={folder}/%n.log
NodeName=alpha,beta CPUs=2
PartitionName=all Nodes=ALL Default=YES State=UP
"""


@pytest.fixture(scope="module")
def hosts(tmp_path_factory):
    with two_hosts(tmp_path_factory.mktemp("hosts")) as pair:
        yield pair


@pytest.fixture
def unshared(hosts):
    """One path, which is another folder on each host."""
    return hosts[0].own.parent / "local"


@pytest.fixture(scope="module")
def slurm(hosts, tmp_path_factory):
    """Start Debian's Slurm on both hosts. Gives the variables that its commands need."""
    program("slurmctld")
    folder = tmp_path_factory.mktemp("slurm")
    config = folder / "slurm.conf"
    config.write_text(SLURM_CONFIG.format(folder=folder))
    hosts[0].sh(f"slurmctld -f {config}")
    for host in hosts:
        host.sh(f"slurmd -f {config}")
    wait_until(lambda: len(list(folder.glob("*.pid"))) == 3)
    return {"SLURM_CONF": str(config)}
