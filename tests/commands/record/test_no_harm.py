"""The job runs as it would without the recorder, whatever happens to the recorder."""

import json
import os
import pty
import signal
import subprocess
import sys

import pytest

from tests.support.command import ROOT, wait_until
from tests.support.jobs import codes, loop, message, recorded, recorded_loop
from tests.support.needs import tmpfs

RECORD = (sys.executable, "-m", "ckptbench", "record", "-o", "job.json", "--")
SAVES = """
def save(step):
    torch.save({"model": model.state_dict(), "sgd": optimizer.state_dict()}, f"out/{step}.pt")
"""
COUNTS_SIGNALS = """
import signal, sys, time
got = []
for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1):
    signal.signal(number, lambda number, _: got.append(number))
print("ready", flush=True)
while len(got) < int(sys.argv[1]):
    time.sleep(0.01)
time.sleep(0.5)
print("got", got)
"""


def start(folder, *command, **options):
    env = os.environ | {"PYTHONPATH": str(ROOT)}
    return subprocess.Popen([*RECORD, *command], cwd=folder, env=env, text=True, **options)


def test_input_output_descriptors_and_the_exit_code_pass_through(tmp_path):
    reading, writing = os.pipe()
    script = f'cat; echo "$@" >&2; echo extra >/dev/fd/{writing}; exit 7'
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    job = start(tmp_path, "sh", "-c", script, "sh", "--help", "--", **pipes, pass_fds=[writing])
    out, err = job.communicate("typed\n")
    assert (out, job.returncode, os.read(reading, 99)) == ("typed\n", 7, b"extra\n")
    assert err.startswith("--help --\n") and "No save was seen. No Python loaded the probe" in err
    assert [path.name for path in tmp_path.iterdir()] == ["job.json"]


def test_each_signal_arrives_once_whether_sent_to_the_recorder_or_to_the_group(tmp_path):
    command = (sys.executable, "-c", COUNTS_SIGNALS, "3")
    job = start(tmp_path, *command, stdout=subprocess.PIPE, start_new_session=True)
    assert job.stdout.readline() == "ready\n"
    os.killpg(job.pid, signal.SIGTERM)
    job.send_signal(signal.SIGUSR1)
    os.killpg(job.pid, signal.SIGINT)
    got = json.loads(job.communicate()[0].removeprefix("got"))
    assert (sorted(got), job.returncode) == ([2, 10, 15], 0)


def test_ctrl_c_on_a_terminal_arrives_once(tmp_path):
    ours, theirs = pty.openpty()
    command = (sys.executable, "-c", COUNTS_SIGNALS, "1")
    job = start(tmp_path, *command, stdout=subprocess.PIPE, preexec_fn=lambda: own_terminal(theirs))
    assert job.stdout.readline() == "ready\n"
    os.write(ours, b"\x03")
    assert job.communicate()[0] == "got [2]\n"


def own_terminal(descriptor):
    os.setsid()
    os.close(os.open(os.ttyname(descriptor), os.O_RDWR))


def test_ignored_signals_stay_ignored_and_no_other_is(tmp_path):
    def mask(*wrapper):
        command = ["sh", "-c", "trap '' INT HUP; exec \"$@\"", "sh", *wrapper]
        command += ["grep", "Sig[IB]", "/proc/self/status"]
        env = os.environ | {"PYTHONPATH": str(ROOT)}
        return subprocess.run(command, cwd=tmp_path, env=env, capture_output=True).stdout

    assert mask(*RECORD) == mask() != b""


@pytest.mark.parametrize(("program", "code"), [("no-such-program", 127), ("/etc/passwd", 126)])
def test_a_command_that_cannot_run_exits_as_in_a_shell(cli, program, code):
    (cli.folder / "job.json").write_text("earlier")
    assert program in cli("record", "-o", "job.json", "--", program, code=code).errors[0]
    assert [path.read_text() for path in cli.folder.glob("job*")] == ["earlier"]


def test_a_job_that_a_signal_ends_gives_128_and_its_number(cli):
    done, case = recorded(cli, "sh", "-c", "kill -9 $$", code=137)
    assert (case["status"], done.stdout) == ("failed", "")


def test_the_jobs_own_sitecustomize_runs_and_its_path_is_unchanged(cli):
    (cli.folder / "own").mkdir()
    (cli.folder / "own/sitecustomize.py").write_text("MARK = 'own'; print('customized')")
    script = "import sitecustomize, sys; print(sitecustomize.MARK, sys.path)"
    env = {"PYTHONPATH": f"{cli.folder}/own:{ROOT}"}
    done, _ = recorded(cli, sys.executable, "-c", script, env=env)
    bare = subprocess.check_output([sys.executable, "-c", script], env=os.environ | env, text=True)
    assert done.stdout == bare and "no optimizer stepped" in done.stderr


def test_checkpoints_are_the_same_to_the_byte_and_the_result_holds_no_secret(cli):
    body = (
        SAVES
        + """
import pickle, shutil
class Holder:
    remove = os.remove
Holder().remove(shutil.copy(__file__, "out/copy"))
assert pickle.loads(pickle.dumps((os.remove, torch.save))) == (os.remove, torch.save)
assert shutil.rmtree.avoids_symlink_attacks
"""
    )
    name = loop(cli, body)
    subprocess.run([sys.executable, name], cwd=cli.folder, check=True)
    (cli.folder / "out").rename(cli.folder / "bare")
    recorded(cli, sys.executable, name, "--token=hunter2", env={"WANDB_KEY": "swordfish"})
    for step in (4, 8, 12):
        own, bare = ((cli.folder / f"{folder}/{step}.pt") for folder in ("out", "bare"))
        assert own.read_bytes() == bare.read_bytes()
    text = (cli.folder / "job.json").read_text()
    assert not any(word in text for word in ("hunter2", "swordfish", "WANDB", name))


COMPILED = """
import torch
from torch._dynamo.utils import counters
model = torch.nn.Linear(8, 8)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

@torch.compile(backend="eager")
def train(saves):
    model.eval()
    model.train()
    model(torch.ones(8)).sum().backward()
    optimizer.step()
    optimizer.zero_grad()
    if saves:
        torch.save(model.state_dict(), "model.pt")

for step in range(1, 14):
    train(step % 4 == 0)
print(sum(counters["graph_break"].values()), counters["stats"]["unique_graphs"])
"""


def test_a_compiled_job_gains_no_graph_break_and_its_steps_are_still_seen(cli):
    bare = subprocess.check_output([sys.executable, "-c", COMPILED], cwd=cli.folder, text=True)
    done, case = recorded(cli, sys.executable, "-c", COMPILED)
    assert done.stdout == bare and len(case["saves"]) == 3
    assert case["job"]["between_steps"] == 4


def test_a_fault_in_the_probe_and_an_unknown_release_stop_only_their_part(cli):
    (cli.folder / "transformers").mkdir()
    (cli.folder / "transformers/__init__.py").write_text("__version__ = '99.0'")
    (cli.folder / "transformers/trainer.py").write_text("class Trainer: pass")
    body = (
        SAVES
        + """
import transformers.trainer
sys.modules["ckptbench_probe.readers"].layout_of_state = None
sys.modules["ckptbench_probe.steps"].Steps._end_step = None
"""
    )
    done, case = recorded_loop(cli, body)
    said = " ".join(done.stderr.split())
    assert "transformers 99.0 is not known: it has no Trainer._save_checkpoint" in said
    assert "steps could not be recorded: TypeError" in said
    assert len(case["saves"]) == len(list(cli.folder.glob("out/*"))) == 3


def test_a_spool_that_fills_up_or_is_full_never_stops_the_job(cli):
    name = loop(cli, SAVES, steps=300, every=2, step_s=0)
    (cli.folder / name).write_text((cli.folder / name).read_text().replace("1024", "16"))
    command = ("record", "-o", "job.json", "--spool", "spool", "--", sys.executable, name)
    with tmpfs(cli.folder / "spool", "300k") as spool:
        done = cli(*command)
        [case] = json.loads((cli.folder / "job.json").read_text())["cases"]
        assert "filled up" in done.stderr and 0 < len(case["saves"]) < 150
        assert "filled up" in message(case, "partly-recorded") and case["status"] == "ok"
        subprocess.run(["cp", "/dev/zero", spool / "filler"], capture_output=True)
        (cli.folder / "out/300.pt").unlink()
        assert "the job was not recorded" in cli(*command).errors[0]
        assert (cli.folder / "out/300.pt").exists()


def test_report_opens_it_while_the_job_runs_and_after_the_recorder_is_killed(cli):
    body = (
        SAVES
        + """
def before_step(step):
    while step == 6 and not os.path.exists("go"):
        time.sleep(0.01)
def at_end():
    os.kill(os.getpid(), 9)
"""
    )
    running = cli.start("record", "-o", "job.json", "--", sys.executable, loop(cli, body))
    path = cli.folder / "job.json"
    wait_until(lambda: path.exists() and json.loads(path.read_text())["cases"][0]["saves"])
    shown = cli("report", "job.json").stdout
    assert "Your job (torch.save, 1 rank)" in shown and "still running" in shown
    running.popen.kill()
    running.finish(-9)
    (cli.folder / "go").touch()
    running.assert_nothing_left()
    assert (cli.folder / "out/12.pt").exists()
    [case] = cli("report", "job.json.spool", "--json").json["cases"]
    assert (len(case["saves"]), case["status"]) == (3, "interrupted")

    _, case = recorded(cli, sys.executable, "job.py", code=137)
    assert (len(case["saves"]), case["status"]) == (3, "failed")
    assert "partly-recorded" not in codes(case)
