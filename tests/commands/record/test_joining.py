"""Hosts that share no folder each record alone, and `report` joins their results."""

import json
import socket
import sys

from tests.support import servers
from tests.support.jobs import bytes_in, codes, loop

SHARDED = """
import torch.distributed as dist
dist.init_process_group("gloo")
def before_step(step):
    dist.barrier()
def save(step):
    torch.save({"weight": model.weight[: 256 * (rank + 1)].clone()}, f"out/{step}-{rank}.pt")
"""


def test_two_pods_give_the_recording_of_the_whole_job(cli, s3):
    with socket.create_server(("127.0.0.1", 0)) as free:
        meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free.getsockname()[1])}
    job = (sys.executable, loop(cli, SHARDED))
    pods = [
        cli.start(
            "record", "-o", f"{n}.json", "--", *job, env=meeting | {"RANK": n, "WORLD_SIZE": "2"}
        )
        for n in "01"
    ]
    for pod in pods:
        assert "partly-recorded" in pod.finish().stderr

    [case] = cli("report", "0.json", "1.json", "--json").json["cases"]
    sizes = [(step, bytes_in(*cli.folder.glob(f"out/{step}-*"))) for step in (4, 8, 12)]
    assert [(save["step"], save["stored_bytes"]) for save in case["saves"]] == sizes
    assert "partly-recorded" not in codes(case) and not case["job"]["events"]
    assert len(case["ranks"]) == 2 and case["job"]["steps"] == 13

    with servers.store_at(s3) as store:
        for name in ("0.json", "1.json"):
            store.backend.publish(name, memoryview((cli.folder / name).read_bytes()))
    assert cli("report", s3.place, *servers.reach(s3), "--json").json["cases"] == [case]

    twin = json.loads((cli.folder / "1.json").read_text()) | {"run_id": "another"}
    (cli.folder / "twin.json").write_text(json.dumps(twin))
    done = cli("report", "0.json", "1.json", "twin.json", "--json")
    assert len(done.json) == 3 and "are not joined" in done.stderr
