"""Stores that lack a request, list late, have a private CA, or write one file slowly."""

import errno
import fcntl
import mmap
import os
import re
import time
from pathlib import Path
from urllib.parse import urlsplit

import pytest

from ckptbench.transfer.extents import Extent, PlainMemory
from ckptbench.units import MIB
from tests.support.command import ONCE, TINY
from tests.support.needs import thorough
from tests.support.proxy import proxied, s3_error
from tests.support.servers import contents, flags, reach, store_at
from tests.support.slowmount import slow_mount
from tests.support.tls import private_ca

SYNC = (*TINY, "--strategy", "sync")


@pytest.mark.parametrize("answer", [(400, "InvalidArgument"), (501, "NotImplemented")])
def test_without_delete_objects_files_are_deleted_singly(cli, s3, answer):
    with proxied(s3, lambda seen: s3_error(*answer) if "?delete" in seen.url else None) as proxy:
        cli("run", *flags(proxy.target), *SYNC, "--iterations", 2, "--keep-last", 1)
        assert contents(s3) == {}
        cli("run", *flags(proxy.target), *SYNC, *ONCE, "--keep-data")
        cli("clean", s3.place, *reach(proxy.target), "--all", "--yes")
    assert contents(s3) == {}


def listing_late(lag_s):
    """Leave each file, and each folder that has only such files, out of listings for a while."""
    born = {}

    def is_new(match):
        times = [at for key, at in list(born.items()) if key.startswith(match[2].decode())]
        return bool(times) and min(times) > time.monotonic() - lag_s

    def rule(request):
        if request.method in ("PUT", "POST"):
            born.setdefault(urlsplit(request.url).path.split("/", 2)[-1], time.monotonic())
        if "list-type=2" not in request.url:
            return None
        answer = request.forward()
        entry = rb"<(Contents|CommonPrefixes)><(?:Key|Prefix)>([^<]*)<.*?</\1>"
        answer.body = re.sub(entry, lambda match: b"" if is_new(match) else match[0], answer.body)
        return answer

    return rule


@pytest.mark.parametrize(
    "command",
    [
        ("run", "--iterations", 3, "--keep-last", 1),
        thorough(("drill", "--steps", 6, "--save-every", 2, "--crash-at", 5)),
    ],
    ids=str,
)
def test_a_listing_that_lags_loses_nothing_and_leaves_nothing(cli, s3, command):
    with proxied(s3, listing_late(1)) as proxy:
        [case] = cli(*command, *flags(proxy.target), *SYNC, "--json").json["cases"]
    assert contents(s3) == {}
    assert command[0] == "run" or case["drill"]["faults"][0]["resumed_from_step"] == 4


def test_what_a_lagging_store_has_kept_restores_at_once(cli, s3):
    with proxied(s3, listing_late(1)) as proxy:
        options = (*flags(proxy.target), *SYNC, "--iterations", 2, "--keep-data", "--json")
        location = cli("run", *options).json["cases"][0]["location"]
        done = cli("restore", location, *reach(proxy.target), "--all-steps", "--json")
    assert len(done.json["cases"][0]["loads"]) == 3


@pytest.mark.parametrize("named_in", ["variable", thorough("option"), thorough("profile")])
def test_every_client_trusts_the_ca_that_boto3_does(cli, s3, named_in):
    bundle, context = private_ca(cli.folder)
    (cli.folder / "aws").write_text(f"[default]\nca_bundle = {bundle}\n")
    env = {"variable": {"AWS_CA_BUNDLE": str(bundle)}, "profile": {"AWS_CONFIG_FILE": "aws"}}
    option = [f"--storage-option=ca_bundle={bundle}"] if named_in == "option" else []
    clients = ("--client", "lean,boto3,obstore,s3torchconnector", "--hang-timeout", 20, "--json")
    with proxied(s3, tls=context) as proxy:
        done = cli(
            "run", *flags(proxy.target), *SYNC, *ONCE, *clients, *option, env=env.get(named_in)
        )
    assert [case["status"] for case in done.json["cases"]] == ["ok"] * 4


def test_obstore_refuses_s3_express_by_name(cli):
    done = cli("plan", "--target", "s3://b--usw2-az1--x-s3", "--client", "obstore", code=2)
    assert "obstore cannot reach an S3 Express bucket" in done.errors[0]


@pytest.mark.parametrize("size_bytes", [MIB + 5, 5 * MIB + 5])
def test_direct_io_is_asked_for_at_open(local, monkeypatch, size_bytes):
    """This file system, like BeeGFS, ignores a later change of the flag."""
    real_write, real_fcntl, at_open, written = os.pwrite, fcntl.fcntl, {}, []

    def noting(call, number):
        def noted(*arguments, **named):
            result = call(*arguments, **named)
            fd = result if number is None else arguments[number]
            at_open[fd] = real_fcntl(fd, fcntl.F_GETFL) & os.O_DIRECT
            return result

        return noted

    def write(fd, data, offset):
        if at_open[fd] and len(data) % 512:
            raise OSError(errno.EINVAL, "Invalid argument")
        written.append((bool(at_open[fd]), len(data)))
        return real_write(fd, data, offset)

    monkeypatch.setattr(os, "open", noting(os.open, None))
    monkeypatch.setattr(os, "dup2", noting(os.dup2, 1))
    monkeypatch.setattr(os, "pwrite", write)
    (data := mmap.mmap(-1, size_bytes))[:] = os.urandom(size_bytes)
    with store_at(local, part_size_bytes=2 * MIB) as store:
        store.write([Extent("file", PlainMemory(memoryview(data)), 0, size_bytes)])
        assert store.backend.describe().io_mode == "direct"
    assert sum(size for direct, size in written if direct) == size_bytes - 5
    assert Path(local.place, "file").read_bytes() == data[:]


@pytest.mark.parametrize(("limit", "warned"), [("each file", True), thorough("all files", False)])
def test_a_mount_that_writes_one_file_slowly_is_told_of_with_both_rates(cli, limit, warned):
    large = ("--workload", "gb", "--size-per-rank", "40MiB", "--ranks", 1, "--strategy", "sync")
    with slow_mount(cli.folder / "slow", limit) as mount:
        done = cli("run", "--target", mount, *large, *ONCE, "--file-order", "parallel", "--json")
        assert list(mount.iterdir()) == []
    told = [
        each["message"] for each in done.json["cases"][0]["warnings"] if each["code"] == "one-file"
    ]
    assert bool(told) == warned
    assert all(re.search(r"wrote \d+ MB/s into one file, and \d+ into 8", text) for text in told)
