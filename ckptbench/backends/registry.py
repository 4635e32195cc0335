"""Find a backend by name. An SDK is imported only when its backend is used."""

from importlib.metadata import EntryPoint, entry_points

from ckptbench.backends.base import Backend
from ckptbench.backends.meter import Meter
from ckptbench.backends.store import Store
from ckptbench.errors import UsageError
from ckptbench.planning.config import Config
from ckptbench.planning.targets import ENTRY_POINT_GROUP, NULL_BACKEND, Target

_BUILT_IN = {
    "local": "ckptbench.backends.local:LocalBackend",
    "s3": "ckptbench.backends.s3:S3Backend",
    "gcs": "ckptbench.backends.gcs:GcsBackend",
    "fsspec": "ckptbench.backends.fsspec:FsspecBackend",
    NULL_BACKEND: "ckptbench.backends.null:NullBackend",
}


def backend_entry(name: str) -> EntryPoint:
    if name in _BUILT_IN:
        return EntryPoint(name, _BUILT_IN[name], ENTRY_POINT_GROUP)
    return entry_points(group=ENTRY_POINT_GROUP)[name]


def open_store(target: Target, config: Config, meter: Meter | None = None) -> Store:
    target.remember_secrets()
    try:
        kind: type[Backend] = backend_entry(target.backend).load()
    except ImportError as error:
        raise UsageError(f"the {target.backend} backend cannot be loaded: {error}") from error
    return Store(kind(target, config, meter or Meter()))
