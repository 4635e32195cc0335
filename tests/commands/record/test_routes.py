"""Saves that no framework makes, and checkpoints that the job sends on to another place."""

import sys

import pytest

from ckptbench.probe.copiers import copy_in
from tests.advice.running import reaching
from tests.support.jobs import TWO_RANKS, bytes_in, codes, loop, message, recorded, recorded_loop
from tests.support.needs import program, thorough

pytestmark = pytest.mark.usefixtures("on_disk")
PICKLED = """
import pickle, numpy
def save(step):
    os.makedirs(folder := f"out/step-{{step}}.tmp")
    with open(f"{{folder}}/weights.pkl", "wb") as file:
        pickle.dump(model.weight.detach().numpy(), file)
    numpy.save(f"{{folder}}/bias.npy", model.bias.detach().numpy())
    for name in os.listdir(folder) if {syncs} else ():
        sync(f"{{folder}}/{{name}}")
    os.rename(folder, f"out/step-{{step}}")
"""
SENT_ON = """
import shutil, subprocess
def save(step):
    os.makedirs(folder := f"out/step-{{step}}")
    torch.save(model.state_dict(), path := f"{{folder}}/model.pt")
    {send}
"""


@pytest.mark.parametrize("syncs", [False, True])
def test_a_save_through_open_gets_its_count_size_and_durability(cli, syncs):
    _, case = recorded_loop(cli, PICKLED.format(syncs=syncs), steps=12, step_s=0.05)
    sizes = [(step, bytes_in(cli.folder / f"out/step-{step}")) for step in (4, 8, 12)]
    assert [(save["step"], save["stored_bytes"]) for save in case["saves"]] == sizes
    assert case["location"].startswith(str(cli.folder / "out"))
    assert codes(case) == (set() if syncs else {"engine-unsynced"})
    assert not syncs or all(save["save_s"] for save in case["saves"])


def test_open_can_be_pickled_from_before_and_after_torch_is_imported(cli):
    script = "import pickle; early = open; import torch; pickle.loads(pickle.dumps((early, open)))"
    assert recorded(cli, sys.executable, "-c", script)[1]["status"] == "ok"


def test_a_dump_beside_known_saves_is_no_checkpoint(cli):
    body = """
    def before_step(step):
        if step in (2, 4):
            with open(f"out/predictions-{step}", "wb") as file:
                file.write(bytes(2**21))
    def save(step):
        torch.save(model.state_dict(), f"out/{step}.pt")
    """
    _, case = recorded_loop(cli, body)
    assert [save["step"] for save in case["saves"]] == [4, 8, 12]
    assert case["payload_bytes"] == bytes_in(cli.folder / "out/4.pt")


def uploading(cli, s3, send):
    body = SENT_ON.format(send=send.replace("PLACE", s3.place))
    env = reaching(s3) | {"S3_ENDPOINT_URL": s3.endpoint_url, "AWS_REGION": "us-east-1"}
    return recorded(cli, sys.executable, loop(cli, body, steps=17, step_s=0.1), env=env)[1]


@pytest.mark.parametrize(
    "send",
    [
        'subprocess.run(["s5cmd", "cp", f"{folder}/", f"PLACE/{step}/"]); shutil.rmtree(folder)',
        thorough('os.system(f"s5cmd cp {path} PLACE/{step}/ > /dev/null 2>&1")'),
        thorough(
            'import boto3; bucket, _, prefix = "PLACE"[5:].partition("/"); '
            'boto3.client("s3").upload_file(path, bucket, f"{prefix}/{step}/model.pt")'
        ),
    ],
)
def test_an_upload_gives_the_checkpoint_its_place(cli, s3, send):
    program("s5cmd")
    case = uploading(cli, s3, send)
    assert (case["location"], case["config"]["backend"]) == (s3.place, "s3")
    assert len(case["saves"]) == 4 and codes(case) == set()
    assert case["config"]["strategy"] == "sync"
    for save in case["saves"]:
        assert save["stored_bytes"] == pytest.approx(4 * 2**20, rel=0.01)
        assert save["save_s"] > save["stall_s"] / 2 and save["unsynced_bytes"] == 0


def test_uploads_that_nobody_waits_for_and_that_fail_are_named(cli, s3):
    program("s5cmd")
    place = '"s3://no-such-bucket/" if step in (4, 12) else f"PLACE/{step}/"'
    send = f'subprocess.Popen(["s5cmd", "cp", path, {place}]); time.sleep(2 * (step == 16))'
    case = uploading(cli, s3, send)
    said = message(case, "upload-failed")
    assert said.startswith("2 of 4 checkpoints did not arrive. At step 4, s5cmd exited with code 1")
    assert all(save["save_s"] for save in case["saves"][1::2])


@pytest.mark.parametrize(
    ("send", "why"),
    [
        ('os.system(f"cp -r {folder} {folder}-copy; true")', "hides the exit code of cp"),
        ('subprocess.run(["cksum", path]); shutil.rmtree(folder)', "that route was not seen"),
    ],
)
def test_what_could_not_be_followed_is_said(cli, send, why):
    _, case = recorded_loop(cli, SENT_ON.format(send=send))
    assert why in message(case, "upload-unseen")


def test_a_synced_checkpoint_that_a_command_copies_on_is_judged_at_its_final_place(cli):
    (cli.folder / "final").mkdir()
    send = 'sync(path); subprocess.run(f"cp -r {folder} final && rm -r {folder}", shell=True)'
    _, case = recorded_loop(cli, SENT_ON.format(send=send))
    assert case["location"] == str(cli.folder / "final") and codes(case) == {"engine-unsynced"}
    assert case["payload_bytes"] == bytes_in(cli.folder / "final/step-4")


@pytest.mark.parametrize(
    ("send", "expected"),
    [
        ('subprocess.run(["mv", folder, f"{folder}-done"])', {"engine-unsynced"}),
        thorough('sync(path); subprocess.run(["cp", path, "for-evaluation.pt"])', set()),
    ],
)
def test_a_rename_keeps_a_finding_and_a_second_copy_adds_none(cli, send, expected):
    assert codes(recorded_loop(cli, SENT_ON.format(send=send))[1]) == expected


@pytest.mark.parametrize("waits", [False, thorough(True)])
def test_a_marker_that_is_written_before_another_rank_has_saved(cli, waits):
    body = f"""
    import torch.distributed as dist
    dist.init_process_group("gloo")
    def save(step):
        time.sleep(0.5 * rank)
        torch.save(model.state_dict(), f"out/{{step}}-{{rank}}.pt")
        if {waits}:
            dist.barrier()
        if not rank:
            with open("out/latest", "w") as file:
                file.write(str(step))
        dist.barrier()
    """
    _, case = recorded(cli, *TWO_RANKS, loop(cli, body, steps=5))
    assert ("incomplete-checkpoint" in codes(case)) != waits
    assert waits or "lacked rank 1's 4-1.pt" in message(case, "incomplete-checkpoint")


@pytest.mark.thorough
def test_a_save_that_ends_the_job_by_the_timeout(cli):
    body = """
    import datetime, torch.distributed as dist
    dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=15))
    class Stuck:
        def __reduce__(self):
            time.sleep(200)
    def save(step):
        if not rank:
            torch.save({"model": model.state_dict(), "stuck": Stuck()}, "out/model.pt")
        dist.barrier()
    """
    _, case = recorded(cli, *TWO_RANKS, loop(cli, body), code=1)
    assert "step 4 was cut off after 1" in message(case, "near-timeout")


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("aws s3 cp --endpoint-url http://h:1 F/a.pt s3://b/p/", ("aws", "s3://b/p/a.pt", True)),
        ("aws s3 sync F s3://b/p --endpoint-url http://h", ("aws", "s3://b/p", True)),
        ("aws s3 sync F s3://b/p --exclude '*.pt'", None),
        ("rclone copy F far:b --s3-secret-access-key SECRET", ("rclone", "rclone://far:b", True)),
        ("rclone copy F :s3,secret_access_key=SE/CRET:b", ("rclone", "rclone://:s3:b", True)),
        ("aws s3 sync F s3://b/p && python evaluate.py", ("aws", "s3://b/p", False)),
        ("cp -r F $BACKUP", None),
        ("nohup gsutil -m cp -r 'F/*' gs://b/p >log 2>&1 &", ("gsutil", "gs://b/p", False)),
        (["bash", "-c", "rsync -a F/ me@host:/to"], ("rsync", "rsync://host:/to", True)),
        (["azcopy", "copy", "F", "https://a/c?sig=secret"], ("azcopy", "https://a/c", True)),
        (["python", "evaluate.py", "F/a.pt", "s3://b/scores"], None),
        ("aws s3 cp s3://b/a.pt F/a.pt", None),
        ("cp 'unclosed F/a.pt", None),
    ],
)
def test_commands_are_read_as_their_programs_read_them(tmp_path, command, expected):
    (tmp_path / "F").mkdir()
    (tmp_path / "F/a.pt").touch()
    saved = {str(tmp_path / "F"), str(tmp_path / "F/a.pt")}
    copy = copy_in(command, tmp_path, saved.__contains__)
    assert (copy and (copy.program, copy.destination, copy.has_verdict)) == expected


def test_a_restart_that_loads_by_an_unknown_route_is_timed_as_a_whole(cli):
    body = PICKLED.format(syncs=False) + "optimizer.load_state_dict(optimizer.state_dict())"
    done, case = recorded_loop(cli, body, steps=5, step_s=0.05)
    assert case["summary"]["restart_s"] and not case["loads"]
    assert "with a load that was not seen" in " ".join(done.stderr.split())
