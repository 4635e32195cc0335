"""Taking any one wait for the GPU, or choice of a GPU, out of the source makes a CPU test fail."""

import re
import shutil
import subprocess
import sys

import pytest

from tests.support.command import ROOT

CALL = re.compile(
    r"^ +([\w.()]+\.(settle\(\)|(synchronize|await_all|await_compute|set_device)\(.*)"
    r"|threading\.setprofile.*|self\._arrived\.record.*|self\._await_gpu\(\)|hide_gpus\(\))$",
    re.M,
)
MUTANTS = [
    (path.relative_to(ROOT), match)
    for path in sorted((ROOT / "ckptbench").rglob("*.py"))
    for match in CALL.finditer(path.read_text())
]


def test_the_waits_are_found():
    assert len(MUTANTS) >= 15


@pytest.mark.thorough
@pytest.mark.parametrize(("path", "match"), MUTANTS, ids=[f"{p.stem}:{m[1]}" for p, m in MUTANTS])
def test_without_this_call_a_test_fails(tmp_path, path, match):
    for name in ("ckptbench", "tests", "workloads"):
        shutil.copytree(ROOT / name, tmp_path / name)
    shutil.copy(ROOT / "pyproject.toml", tmp_path)
    text = match.string
    (tmp_path / path).write_text(f"{text[: match.start(1)]}pass{text[match.end(1) :]}")
    tests = ("tests/rank/state/test_state.py", "tests/rank/state/test_cuda.py", "-x", "-q")
    quick = ("-k", "not every_engine and not agent_imports")
    done = subprocess.run(
        [sys.executable, "-m", "pytest", *tests, *quick], cwd=tmp_path, capture_output=True
    )
    assert done.returncode == pytest.ExitCode.TESTS_FAILED, done.stdout
