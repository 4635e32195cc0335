"""A drill of a user's job on two hosts, under torchrun and under Slurm."""

import json
import os
import subprocess
import sys

import pytest

from tests.support.command import wait_until
from tests.support.jobs import JOBS, TORCHRUN
from tests.support.needs import thorough

FSDP = (JOBS / "fsdp_job.py", "{folder}", "--steps", 20, "--width", 64, "--resume-newest")
RANK_FROM_SLURM = (
    'RANK=$SLURM_PROCID WORLD_SIZE=$SLURM_NTASKS MASTER_ADDR=alpha MASTER_PORT=29700 exec "$@"'
)
SRUN = ("srun", "--nodes=2", "--ntasks=2", "--kill-on-bad-exit", "sh", "-c", RANK_FROM_SLURM, "sh")
STAGING_JOB = """\
import os, shutil, sys, torch, torch.distributed as dist
folder, local = sys.argv[1:]
dist.init_process_group("gloo")
torch.manual_seed(0)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(64, 64))
optimizer, first = torch.optim.SGD(model.parameters(), lr=0.1), 0
if os.path.exists(f"{folder}/model.pt"):
    model.load_state_dict(torch.load(f"{folder}/model.pt"))
    with open(f"{local}/step") as file:
        first = int(file.read())
for step in range(first + 1, 21):
    model(torch.full((64,), 1 / step)).sum().backward()
    optimizer.step()
    optimizer.zero_grad()
    if step % 4 == 0:
        with open(f"{local}/step", "w") as file:
            file.write(str(step))
        if dist.get_rank() == 0:
            torch.save(model.state_dict(), f"{folder}/partial")
            os.replace(f"{folder}/partial", f"{folder}/model.pt")
        dist.barrier()
"""


def drill(*options):
    return "drill", "-v", "--target", "target", "-o", "drill.json", *options, "--"


def around_torchrun(cli, hosts, *options, job=FSDP):
    meeting = ("--nnodes=2", "--nproc-per-node=1", "--master-addr=alpha", "--master-port=29710")
    return [
        cli.start(*drill(*options), *TORCHRUN, *meeting, f"--node-rank={number}", *job, host=host)
        for number, host in enumerate(hosts)
    ]


def under_slurm(cli, hosts, slurm, *options):
    return cli.start(*drill(*options), *SRUN, sys.executable, *FSDP, host=hosts[0], env=slurm)


def the_drill(cli):
    return json.loads((cli.folder / "drill.json").read_text())["cases"][0]["drill"]


def ranks_on(host):
    found = subprocess.run([*host.enter, "pgrep", "-f", "_job[.]py"], capture_output=True)
    return found.stdout.split()


@pytest.mark.parametrize(
    "options", [("--crash-host", 1), thorough(("--crash-rank", 0)), thorough(("--when", "step"))]
)
def test_a_drill_on_each_host_around_torchrun_gives_one_result(cli, hosts, options):
    first, second = (each.finish() for each in around_torchrun(cli, hosts, *options))
    assert "2 ranks on 2 hosts" in first.stdout and "Your job" not in second.stdout
    [fault] = the_drill(cli)["faults"]
    assert the_drill(cli)["hosts"] == 2
    assert (fault["outcome"], fault["resumed_from_step"]) == ("resumed", 8)
    assert not any(map(ranks_on, hosts))


@pytest.mark.parametrize(
    ("options", "outcome"),
    [
        (("--when", "mid-save"), "cannot-start"),
        thorough(("--crash-host", 1), "resumed"),
        thorough(("--fault", "preempt"), "resumed"),
    ],
)
def test_a_drill_around_srun_reaches_each_host(cli, hosts, slurm, options, outcome):
    """The job picks its newest folder, whole or not."""
    under_slurm(cli, hosts, slurm, *options).finish(0 if outcome == "resumed" else 4)
    [fault] = the_drill(cli)["faults"]
    assert (the_drill(cli)["hosts"], fault["outcome"]) == (2, outcome)
    assert not any(map(ranks_on, hosts))


@pytest.mark.thorough
@pytest.mark.parametrize(("options", "code"), [(("--crash-host", 1), 4), (("--when", "step"), 0)])
def test_a_lost_host_loses_its_local_disk(cli, hosts, options, code):
    (cli.folder / "staging_job.py").write_text(STAGING_JOB)
    job = ("staging_job.py", "{folder}", "{local}")
    for each in around_torchrun(cli, hosts, *options, job=job):
        each.finish(code)
    [fault] = the_drill(cli)["faults"]
    assert fault["outcome"] == ("cannot-start" if code else "resumed")
    assert not code or "FileNotFoundError" in fault["error"]


@pytest.mark.parametrize("launcher", ["slurm", thorough("torchrun")])
def test_a_killed_drill_leaves_no_process_on_any_host(cli, hosts, launcher, request):
    never = ("--crash-at", 19, "--hang-timeout", "5min")
    if launcher == "slurm":
        first = under_slurm(cli, hosts, request.getfixturevalue("slurm"), *never)
    else:
        first, _ = around_torchrun(cli, hosts, *never)
    wait_until(lambda: list(cli.folder.glob("target/*/*/step-4/.metadata")))
    subreapers = [each for each in first.family() if "hosts.subreaper" in " ".join(each.cmdline())]
    min(subreapers, key=lambda each: each.create_time()).parent().kill()
    wait_until(lambda: not any(map(ranks_on, hosts)))
    if launcher == "slurm":
        queue, env = (
            (*hosts[0].enter, "squeue", "-h"),
            os.environ | request.getfixturevalue("slurm"),
        )
        wait_until(lambda: not subprocess.check_output(queue, env=env))
