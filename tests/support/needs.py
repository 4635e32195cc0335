"""What a test needs from the machine. Absent, the test skips, unless that must not happen."""

import os
import shutil
import subprocess
from contextlib import contextmanager

import pytest


def absent(reason, required_by="REQUIRE_TOOLS"):
    """`.ci/run` installs every tool, and sets the variable that makes a missing one a failure."""
    if os.environ.get(required_by) == "true":
        pytest.fail(reason)
    pytest.skip(reason)


def program(name, required_by="REQUIRE_TOOLS"):
    if not shutil.which(name):
        absent(f"needs {name}", required_by)
    return shutil.which(name)


def root():
    """Namespaces and mounts need it."""
    if subprocess.run(["unshare", "--net", "--mount", "true"], capture_output=True).returncode:
        absent("needs root")


def server(name):
    return program(name, required_by="CI")


@contextmanager
def tmpfs(folder, size):
    """A small file system, for filling up."""
    folder.mkdir(exist_ok=True)
    mount = ["mount", "-t", "tmpfs", "-o", f"size={size}", "tmpfs", folder]
    if subprocess.run(mount, capture_output=True).returncode:
        pytest.skip("needs the right to mount a tmpfs")
    try:
        yield folder
    finally:
        subprocess.run(["umount", "--lazy", folder], check=True)


def thorough(*values):
    """Parameters that only `make test-all` runs."""
    return pytest.param(*values, marks=pytest.mark.thorough)
