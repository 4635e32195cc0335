"""Only a tested release of a framework runs."""

import subprocess
import sys

import pytest

from tests.support.command import ONCE, ROOT, TINY


def installed(folder, **versions):
    for package, version in versions.items():
        (info := folder / f"{package}-{version}.dist-info").mkdir()
        (info / "METADATA").write_text(f"Name: {package}\nVersion: {version}\n")
    return {"PYTHONPATH": f"{ROOT}:{folder}"}


@pytest.mark.parametrize("version", ["0.15.3", "0.19.2", "0.22.0rc1"])
def test_an_untested_megatron_is_refused_before_the_start(cli, version):
    env = installed(cli.folder, megatron_core=version)
    [error] = cli("run", *TINY, "--engine", "megatron", env=env, code=2).errors
    assert f"megatron-core {version} is installed" in error and "0.16 and 0.21" in error


def test_a_checkout_of_an_untested_megatron_is_refused_by_its_ranks(cli):
    (core := cli.folder / "megatron/core").mkdir(parents=True)
    (core.parent / "__init__.py").touch()
    (core / "__init__.py").write_text("__version__ = '0.18.0'")
    done = cli("run", *TINY, *ONCE, "--engine", "megatron", "--strategy", "sync", code=2)
    assert "megatron-core 0.18.0 is installed" in done.errors[0]


def test_the_current_megatron_needs_another_package_for_background_saves(cli):
    env = installed(cli.folder, megatron_core="0.21.0", nvidia_resiliency_ext="0.6.0")
    done = cli("plan", *TINY, "--engine", "megatron", "--json", env=env)
    assert [case["config"]["strategy"] for case in done.json["cases"]] == ["sync"]
    assert "pip install 'nvidia-resiliency-ext>=0.7.1'" in done.json["notices"][0]


WORKER = """
import gc
from ckptbench.rank.engines.megatron import library

queues = library.import_module(library._QUEUES)
loop = lambda *_: print(len(gc.get_objects()), gc.get_freeze_count())
setattr(queues.PersistentAsyncCaller, library._WORKER_LOOP, loop)
library._work(0, 0)
"""


@pytest.mark.thorough
def test_megatrons_worker_has_little_to_collect_between_saves():
    done = subprocess.run([sys.executable, "-c", WORKER], capture_output=True, check=True)
    collected, frozen = map(int, done.stdout.split()[-2:])
    assert collected < frozen / 100
