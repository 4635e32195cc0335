"""Lustre's layouts, as `lustre_user.h` defines their bytes. No real Lustre has run."""

import os
import struct

import pytest

import ckptbench
from ckptbench.analysis.schema import StorageInfo, Striping
from ckptbench.backends.local.lustre import striping_of
from ckptbench.runner.striping import narrowness
from ckptbench.units import GIB, MIB
from ckptbench.workloads.catalog import load_workload
from ckptbench.workloads.shape import Shape


def plain(count):
    return struct.pack("<II16xIHH", 0x0BD10BD0, 1, MIB, count, 0)


def progressive(*parts):
    header = struct.pack("<IIIHHH14x", 0x0BD60BD0, 0, 0, 0, len(parts), 0)
    entries = (
        struct.pack("<IIQQII16x", n, 0, start, 2**64 - 1, 32 + 48 * len(parts) + 32 * n, 32)
        for n, (start, _) in enumerate(parts)
    )
    return header + b"".join(entries) + b"".join(plain(count) for _, count in parts)


@pytest.mark.parametrize(
    ("layout", "found"),
    [
        (plain(0), [(0, 1)]),
        (plain(0xFFFF), [(0, None)]),
        (progressive((0, 1), (64 * MIB, 4), (GIB, 0xFFFF)), [(0, 1), (64 * MIB, 4), (GIB, None)]),
        (b"short", []),
    ],
)
def test_a_layout_is_read(tmp_path, monkeypatch, layout, found):
    monkeypatch.setattr(os, "getxattr", lambda *_: layout)
    assert [(each.from_bytes, each.count) for each in striping_of(tmp_path)] == found


@pytest.mark.parametrize(
    ("workload", "ranks", "count", "targets", "warns"),
    [
        ("mixed", 2, 1, None, True),
        ("gb", 8, 2, 64, True),
        ("gb", 8, 8, 64, False),
        ("gb", 2, None, 64, False),
        ("gb", 64, 1, None, False),
        ("kb", 2, 1, 64, False),
    ],
)
def test_only_few_large_files_on_few_stripes_are_narrow(workload, ranks, count, targets, warns):
    striping = [Striping(from_bytes=0, count=count, size_bytes=MIB)]
    storage = StorageInfo(striping=striping, storage_targets=targets)
    assert bool(narrowness(load_workload(workload).resolve(Shape(ranks=ranks)), storage)) == warns


def test_a_run_records_the_striping_and_warns(local, monkeypatch):
    monkeypatch.setattr(os, "getxattr", lambda *_: plain(1))
    work = {"workload": "gb", "size_per_rank": "2MiB", "iterations": 1, "strategy": "sync"}
    [case] = ckptbench.run(target=local.place, device="cpu", **work).cases
    [message] = (each.message for each in case.warnings if each.code == "narrow-stripes")
    assert case.storage.striping[0].count == 1 and "at most 2 storage targets" in message
