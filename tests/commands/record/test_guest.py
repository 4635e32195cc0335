"""The probe is a guest in the job's process: descriptors, signals and locks stay the job's own."""

import json
import os
import signal
import subprocess
import sys

import pytest
import torch

from tests.support import needs
from tests.support.command import ROOT, wait_until
from tests.support.jobs import codes, loop, recorded, recorded_loop

HOSTILE_HABITS = """
import fcntl, signal, subprocess
got = []
signal.signal(signal.SIGCHLD, lambda *_: got.append("child"))
descriptors = sorted(os.listdir("/proc/self/fd"))
TRY_LOCK = "import fcntl, sys; fcntl.lockf(open(sys.argv[1], 'r+b'), fcntl.LOCK_EX | fcntl.LOCK_NB)"

def save(step):
    if step == 4:
        torch.save(model.state_dict(), "out/4.pt")
        assert threading.active_count() == 1 and not got
        assert sorted(os.listdir("/proc/self/fd")) == descriptors
        return
    os.closerange(3, 256)
    files = [open(f"out/{step}.{number}", "wb") for number in range(8)]
    if step == 12:
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
        os.kill(os.getpid(), signal.SIGTERM)
    with open(f"out/{step}.pt", "wb") as file:
        fcntl.lockf(file, fcntl.LOCK_EX)
        torch.save(model.state_dict(), file)
        time.sleep(0.5)
        assert subprocess.run([sys.executable, "-c", TRY_LOCK, file.name]).returncode
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])
"""


def test_closed_descriptors_blocked_signals_and_locks_stay_as_the_job_set_them(cli):
    env = {"OPENBLAS_NUM_THREADS": "1"}
    _, case = recorded(cli, sys.executable, loop(cli, HOSTILE_HABITS), env=env, code=143)
    for step in (4, 8, 12):
        assert torch.load(cli.folder / f"out/{step}.pt")["weight"].shape == (1024, 1024)
    assert {path.stat().st_size for path in cli.folder.glob("out/*.[0-7]")} == {0}
    assert [save["step"] for save in case["saves"]] == [4, 8, 12]


def test_what_a_signal_handler_raises_inside_the_probe_reaches_the_job(cli):
    body = """
    import signal
    class Notice(Exception): pass
    class Handler:
        def __call__(self, number, frame):
            raise Notice
    signal.signal(signal.SIGUSR1, Handler())
    readers = sys.modules["ckptbench_probe.readers"]
    readers.signature_of = lambda state: signal.raise_signal(signal.SIGUSR1)
    def save(step):
        try:
            torch.save(model.state_dict(), "out/model.pt")
        except Notice:
            print("noticed")
    """
    done, _ = recorded_loop(cli, body)
    assert done.stdout == "noticed\n" * 3


def observer_of(running):
    def found():
        return [p for p in running.family() if "observer.main" in " ".join(p.cmdline())]

    return wait_until(found)[0]


WAITS = """
def before_step(step):
    while step == 6 and not os.path.exists("go"):
        time.sleep(0.01)
def save(step):
    torch.save(model.state_dict(), f"out/{step}.pt")
"""


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
def test_the_observer_ignores_a_notice_and_its_death_only_ends_the_recording(cli, number):
    running = cli.start("record", "-o", "job.json", "--", sys.executable, loop(cli, WAITS))
    path = cli.folder / "job.json"
    wait_until(lambda: path.exists() and json.loads(path.read_text())["cases"][0]["saves"])
    observer_of(running).send_signal(number)
    (cli.folder / "go").touch()
    running.finish().assert_nothing_left()
    [case] = json.loads(path.read_text())["cases"]
    is_killed = number == signal.SIGKILL
    assert (len(case["saves"]), "partly-recorded" in codes(case)) == (
        1 if is_killed else 3,
        is_killed,
    )
    assert (cli.folder / "out/12.pt").exists()


def test_a_job_in_other_namespaces_starts_an_observer_that_is_not_its_child(cli):
    needs.root()
    body = WAITS + "def at_end():\n    assert not __import__('psutil').Process().children()"
    (cli.folder / "go").touch()
    done, case = recorded(cli, "unshare", "--mount", "--net", sys.executable, loop(cli, body))
    assert len(case["saves"]) == 3 and "partly-recorded" not in codes(case)
    done.assert_nothing_left()


def test_with_sigchld_ignored_the_job_inherits_that_and_its_exit_code_is_kept(tmp_path):
    job = "import signal, sys; sys.exit(7 if signal.getsignal(17) == signal.SIG_IGN else 1)"
    done = subprocess.run(
        [sys.executable, "-m", "ckptbench", "record", "-o", "j.json", sys.executable, "-c", job],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": str(ROOT)},
        preexec_fn=lambda: signal.signal(signal.SIGCHLD, signal.SIG_IGN),
    )
    assert done.returncode == json.loads((tmp_path / "j.json").read_text())["exit_code"] == 7


def test_a_password_with_a_slash_reaches_no_output(cli):
    body = """
    import fsspec.spec
    class Stream(fsspec.spec.AbstractBufferedFile):
        pass
    class Storage(fsspec.AbstractFileSystem):
        protocol = "ftp"
    def save(step):
        with Stream(Storage(), f"me:swordfish/hunter2@host/run/{step}.pt", "wb") as file:
            torch.save(model.state_dict(), file)
    """
    done, case = recorded_loop(cli, body)
    cli("report", "job.json", "-o", "job.html")
    texts = done.stderr + "".join(path.read_text() for path in cli.folder.glob("job.[jh]*"))
    assert case["location"] == "ftp://host/run"
    assert "swordfish" not in texts and "hunter2" not in texts
