"""The local backend's contract suite on a real NFS mount and on a FUSE mount."""

import os
import re
import subprocess
import sys

from tests.support.command import ONCE, ROOT, TINY
from tests.support.guest import KERNEL, run_in_guest
from tests.support.needs import program, root

# The guest brings an NFS server and client that the host's kernel may lack.
GUEST = """\
export PATH=/usr/sbin:/usr/bin:/sbin:/bin PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 NO_COLOR=1
mkdir /run/export /run/mount
modprobe -d {kernel} -a nfsd nfsv4
ip link set lo up
mount -t tmpfs state /var/lib/nfs; touch /var/lib/nfs/etab; mkdir /var/lib/nfs/v4recovery
mount -t tmpfs export /run/export; mount -t nfsd nfsd /proc/fs/nfsd
exportfs -o rw,sync,fsid=0,no_root_squash,no_subtree_check 127.0.0.1:/run/export
rpc.mountd -N 2 -N 3; rpc.nfsd -N 3 -G 10 4
mount -t nfs4 127.0.0.1:/ /run/mount && grep /run/mount /proc/mounts && cd {root} &&
    TMPDIR=/run {suite} -p xdist -p timeout --basetemp=/run/mount/tests | cat
"""
SUITE = [sys.executable, "-B", "-m", "pytest", "-q", "-p", "no:cacheprovider"]
SUITE += ["tests/backends/test_contract.py", "-k", "local and not fsspec"]


def test_the_contract_holds_on_nfs(tmp_path):
    program("rpc.nfsd")
    script = GUEST.format(kernel=KERNEL, root=ROOT, suite=subprocess.list2cmdline(SUITE))
    said = run_in_guest(script, tmp_path, timeout_s=800)
    assert "/run/mount nfs4" in said, said[-3000:]
    assert re.search(r"^\d+ passed, \d+ deselected in", said, re.M), said[-3000:]


def test_the_contract_holds_on_fuse_and_a_run_says_what_it_cannot_promise(cli, tmp_path):
    root()
    below, mount = tmp_path / "below", tmp_path / "mount"
    for folder in (below, mount):
        folder.mkdir()
    subprocess.run([program("bindfs"), below, mount], check=True)
    try:
        assert os.path.ismount(mount)
        done = subprocess.run(
            [*SUITE, f"--basetemp={mount}/tests"], cwd=ROOT, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stdout
        [case] = cli("run", "--target", mount, *TINY, *ONCE, "--strategy", "sync", "--json").json[
            "cases"
        ]
    finally:
        subprocess.run(["umount", "--lazy", mount], check=True)
    assert {"cached-read", "durability-unknown"} <= {
        warning["code"] for warning in case["warnings"]
    }
