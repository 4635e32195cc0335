"""A restart waits for the driver, which a script stands in for here."""

import os
import time

from ckptbench.commands.drill.job.hosts.gpus import await_release


def driver_that_holds(folder, monkeypatch, pid, queries):
    (program := folder / "nvidia-smi").write_text(
        f"#!/bin/sh\necho 7\necho >>{folder}/asked\n"
        f"if [ $(wc -l <{folder}/asked) -le {queries} ]; then echo {pid}; fi\n"
    )
    program.chmod(0o755)
    monkeypatch.setenv("PATH", f"{folder}:{os.environ['PATH']}")


def test_it_waits_for_the_killed_ranks_and_for_no_other_process(tmp_path, monkeypatch):
    driver_that_holds(tmp_path, monkeypatch, 41, queries=2)
    assert await_release({40, 41}, time.monotonic() + 60)
    assert len((tmp_path / "asked").read_text()) == 3


def test_it_gives_up_at_its_deadline(tmp_path, monkeypatch):
    driver_that_holds(tmp_path, monkeypatch, 41, queries=1000)
    assert not await_release({41}, time.monotonic())
