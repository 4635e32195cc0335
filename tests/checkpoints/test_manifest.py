import json

import pytest
from msgspec import structs

from ckptbench.checkpoints.manifest import Manifest, decode_manifest, encode_manifest
from ckptbench.checkpoints.steps import Checkpoints
from ckptbench.errors import DataError, UsageError
from ckptbench.planning.config import Config
from ckptbench.workloads.catalog import load_workload
from tests.support.servers import store_at

WORK = load_workload("gb").resolve(Config())
MANIFEST = Manifest(step=1, config=Config(), work=WORK, files={"a/b": 3})


def test_a_manifest_survives_reformatting():
    text = json.dumps(json.loads(encode_manifest(MANIFEST)), indent=2, sort_keys=True)
    assert decode_manifest(text.replace("\n", "\r\n").encode("utf-8-sig"), "m") == MANIFEST


def test_a_newer_format_asks_for_an_upgrade():
    with pytest.raises(UsageError, match="upgrade ckptbench"):
        decode_manifest(encode_manifest(structs.replace(MANIFEST, format_version=99)), "m")


@pytest.mark.parametrize("name", ["../x", "/etc/passwd", "a/../../x", "a\0"])
def test_names_that_lead_outside_are_refused(name):
    groups = (structs.replace(WORK.groups[0], name=name),)
    for change in ({"files": {name: 1}}, {"work": structs.replace(WORK, groups=groups)}):
        with pytest.raises(DataError, match="outside"):
            decode_manifest(encode_manifest(structs.replace(MANIFEST, **change)), "m")


def test_removal_takes_the_manifest_before_any_file(local, monkeypatch):
    with store_at(local) as store:
        checkpoints = Checkpoints(store)
        store.backend.put("step-000001/a/b", memoryview(b"abc"))
        checkpoints.commit(MANIFEST)
        monkeypatch.setattr(store, "delete", lambda _: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            checkpoints.remove(1)
        assert list(store.backend.listing("")) == ["step-000001/a/b"]
