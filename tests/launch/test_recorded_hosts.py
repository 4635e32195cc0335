"""A recorded job on two hosts gives one result."""

import json
import sys

from tests.support.jobs import JOBS, TORCHRUN, bytes_in, codes, loop


def the_case(cli):
    return json.loads((cli.folder / "job.json").read_text())["cases"][0]


def test_a_recorder_on_each_host_with_clocks_that_disagree(cli, hosts):
    nodes = []
    for number, host in enumerate(hosts):
        skewed = ("unshare", "--time", f"--monotonic={number * 86400}", "--fork")
        launcher = (*TORCHRUN, "--nnodes=2", f"--node-rank={number}", "--master-addr=alpha")
        job = (*skewed, *launcher, "--master-port=29877", JOBS / "fsdp_job.py", "out")
        under = (*host.under(cli.folder), "env", "GLOO_SOCKET_IFNAME=eth0")
        nodes.append(cli.start("record", "-o", "job.json", "--", *job, under=under))
    for node in nodes:
        assert "Your job (DCP, 2 ranks)" in node.finish().stderr
    case = the_case(cli)
    assert [rank["host"] for rank in case["ranks"]] == ["alpha", "beta"]
    assert (len(case["saves"]), codes(case)) == (3, set())
    assert case["saves"][-1]["stored_bytes"] == bytes_in(cli.folder / "out/step-12")
    assert all(save["save_s"] < 60 for save in case["saves"])
    assert not (cli.folder / "job.json.spool").exists()


def test_a_recorder_for_each_rank_of_which_one_is_killed(cli, hosts):
    body = """
    def save(step):
        torch.save(model.state_dict(), f"out/{step}-{rank}.pt")
    def at_end():
        if rank:
            os.kill(os.getpid(), 9)
        while not os.path.exists("over"):
            time.sleep(0.01)
    """
    command = ("record", "-o", "job.json", "--", sys.executable, loop(cli, body))
    first, second = (
        cli.start(*command, host=host, env={"RANK": str(rank), "PMIX_NAMESPACE": "job@1"})
        for rank, host in enumerate(hosts)
    )
    assert second.finish(137).stderr == ""
    (cli.folder / "over").touch()
    first.finish()
    case = the_case(cli)
    assert (case["exit_code"], len(case["saves"]), case["files"]) == (137, 3, 2)
    assert "written-twice" not in codes(case)
