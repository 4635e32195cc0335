"""Backend plug-ins as they were written for release 1.0, with every import that it offered."""

from tests.support.command import ONCE, TINY
from tests.support.engines import install

PLUGINS = """
import os, pathlib
from msgspec import structs
from ckptbench.analysis.schema import StorageInfo
from ckptbench.backends.base import Backend, Upload, too_short
from ckptbench.backends.local import LocalBackend
from ckptbench.backends.meter import Meter
from ckptbench.errors import MissingError, RejectedError, StorageError, TransientError
from ckptbench.planning.config import Config
from ckptbench.planning.targets import Target

class Shelf(LocalBackend):
    def __init__(self, target: Target, config: Config, meter: Meter):
        folder = target.place.removeprefix("shelf://")
        super().__init__(structs.replace(target, place=folder), config, meter)

class Parts(Upload):
    def __init__(self, backend, key):
        self.backend, self.key, self.parts = backend, key, {}
    def put(self, index, offset, data):
        self.parts[index] = bytes(data)
    def finish(self):
        self.backend.put(self.key, b"".join(self.parts[n] for n in sorted(self.parts)))
        return ()
    def abort(self):
        pass

class Vault(Backend):
    option_names = ("colour",)
    def path(self, key):
        return pathlib.Path(self.target.place.removeprefix("vault://"), key)
    def describe(self):
        return StorageInfo(endpoint=self.target.options["colour"])
    def put(self, key, data):
        self.path(key).parent.mkdir(parents=True, exist_ok=True)
        self.request("put", key, lambda: self.path(key).write_bytes(data), len(data))
    def begin(self, key, size_bytes):
        return Parts(self, key)
    def get(self, key, offset, into):
        data = self.request("get", key, self.path(key).read_bytes, len(into))[offset:]
        if len(data) < len(into):
            raise too_short(offset + len(into))
        into[:] = data[: len(into)]
    def size(self, key):
        return self.request("head", key, self.path(key).stat).st_size
    def listing(self, folder):
        files = (p for p in self.path(folder).rglob("*") if p.is_file())
        return {os.path.relpath(p, self.path("")): p.stat().st_size for p in files}
    def folders(self, folder):
        return sorted(path.name for path in self.path(folder).glob("*/"))
    def delete(self, keys):
        for key in keys:
            self.path(key).unlink(missing_ok=True)
    def classify(self, error):
        return MissingError("not found") if isinstance(error, FileNotFoundError) else None
"""


def test_an_installed_package_adds_backends(cli, local):
    (cli.folder / "mine.py").write_text(PLUGINS)
    env = install(cli.folder, "ckptbench.backends", "shelf=mine:Shelf\nvault=mine:Vault")
    targets = [f"--target={name}://{local.place}/{name}" for name in ("shelf", "vault")]
    options = ("--storage-option", "vault:colour=red", "--part-size", "64KiB", *TINY, *ONCE)
    sweep = ("--engine", "native,torch", "--strategy", "async", "--json")
    cases = cli("run", *targets, *options, *sweep, env=env).json["cases"]
    assert [case["config"]["backend"] for case in cases] == ["shelf", "shelf", "vault", "vault"]
    assert all(case["loads"][0]["verified"] for case in cases)
    assert cases[-1]["storage"]["endpoint"] == "red"
