"""Wrap a module's calls right after it has run, before any other module can import them by name."""

from __future__ import annotations

import os
import sys

TYPE_CHECKING = False  # Importing `typing` would slow the start of every Python in the job.
if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any

    from .patcher import Patcher

STARTED_MARK = "python-started"
"""A file in the spool, which tells that some Python has loaded the probe."""
_FIRST_MODULES = ("torch", "safetensors", "fsspec.spec", "ray._private.worker")


def install(archive: str) -> None:
    """`archive` is the copy of the probe, which lies in the spool."""
    sys.meta_path.insert(0, _Finder(archive))
    mark = os.path.join(os.path.dirname(archive), STARTED_MARK)
    try:
        if not os.path.exists(mark):
            os.close(os.open(mark, os.O_WRONLY | os.O_CREAT, 0o666))
    except OSError:
        return  # A spool that fails is reported when there is something to write.


class _Finder:
    """Loads the rest of the probe only in a process that imports something worth watching."""

    def __init__(self, archive: str) -> None:
        self._archive = archive
        self._patcher: Patcher | None = None
        self._has_started = False
        self._finding: set[str] = set()

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name in _FIRST_MODULES and not self._has_started:
            self._start()
        if not (self._patcher and self._patcher.watches(name)) or name in self._finding:
            return None
        self._finding.add(name)  # Another hook like this one would ask us again.
        try:
            spec = _find_elsewhere(name, path, target)
        finally:
            self._finding.discard(name)
        if spec and hasattr(spec.loader, "exec_module"):
            spec.loader = _Loader(spec.loader, self._patcher)  # type: ignore[assignment]
        return spec

    def _start(self) -> None:
        self._has_started = True
        try:
            from .patcher import Patcher
            from .remote import start_again_under_an_agent

            start_again_under_an_agent(os.path.dirname(self._archive))
            self._patcher = Patcher(self._archive)
            self._patcher.patch_what_is_imported()
        except Exception as error:
            sys.stderr.write(f"ckptbench: this process is not recorded: {error!r}\n")


def _find_elsewhere(name: str, path: Any, target: Any) -> ModuleSpec | None:
    for finder in list(sys.meta_path):
        spec = finder.find_spec(name, path, target) if hasattr(finder, "find_spec") else None
        if spec:
            return spec
    return None


class _Loader:
    def __init__(self, loader: Any, patcher: Patcher) -> None:
        self._loader, self._patcher = loader, patcher

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        module.__loader__ = self._loader
        if module.__spec__:
            module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        self._patcher.patch(module)
