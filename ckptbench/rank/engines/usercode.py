"""Import a user's engine, and report whatever it raises by its own file and line."""

import importlib.util
import inspect
import os
import pkgutil
import sys
import traceback
from collections.abc import Callable
from contextlib import AbstractContextManager
from importlib.machinery import SourceFileLoader
from pathlib import Path
from typing import Any

import torch.distributed as dist

from ckptbench.errors import (
    CkptbenchError,
    DataError,
    EngineError,
    PeerLostError,
    StorageError,
    UsageError,
    gpu_failure,
    lost_peer,
)
from ckptbench.planning.enginecode import EngineCode
from ckptbench.rank.engines.translation import errors_by_rank, on_one_line, translating

# No storage and no data cause these, so a restart or an older checkpoint cannot cure them.
_MISTAKES = (NameError, AttributeError, TypeError, ImportError, SyntaxError, NotImplementedError)


class UserCode:
    def __init__(self, code: EngineCode) -> None:
        self._name = code.file or code.module or ""
        if code.folder and code.folder not in sys.path:
            sys.path.append(code.folder)  # At the end, so that a `torch.py` there hides nothing.
        self._home = code.file or _package_path(self._name)
        with self.running("import"):
            module = _import_file(code.file) if code.file else pkgutil.resolve_name(self._name)
        self.save, self.load = (self._function(module, name) for name in ("save", "load"))
        self.wants_dtensors = bool(getattr(module, "DTENSORS", False))

    def running(self, action: str) -> AbstractContextManager[None]:
        """Translate an exception of the user's `import`, `save` or `load` into one of ours."""
        # DCP's exception is no `Exception`, and neither is that of `sys.exit`.
        return translating(BaseException, lambda error: self._failure(error, action))

    def _failure(self, error: BaseException, action: str) -> CkptbenchError | None:
        if isinstance(error, MemoryError):
            return None
        cause = _own_failure(error)
        if cause is None:
            return PeerLostError(f"another rank failed to {action}")
        if isinstance(cause, RuntimeError) and (lost := lost_peer(cause)):
            return lost
        place = self._place(error, action)
        if of_gpu := gpu_failure(cause):
            return EngineError(f"{place}: {of_gpu}", of_gpu.exit_code)
        message = f"{place}: {type(cause).__name__}: {on_one_line(cause, 400)}"
        return EngineError(message.rstrip(": "), _exit_code(cause, action))

    def _function(self, module: object, name: str) -> Callable[[Any, str], object]:
        try:
            function: Callable[[Any, str], object] = getattr(module, name)
            inspect.signature(function).bind("state", "folder")
        except (AttributeError, TypeError):
            raise UsageError(f"{self._name} has no function {name}(state, folder)") from None
        if inspect.iscoroutinefunction(function) or inspect.isgeneratorfunction(function):
            raise UsageError(f"{self._name}: {name} must be a plain function")
        return function

    def _place(self, error: BaseException, action: str) -> str:
        """Name the innermost line of the user's own that the exception passed through."""
        frames = traceback.extract_tb(error.__traceback__)
        if own := [frame for frame in frames if frame.filename.startswith(self._home)]:
            return f"{own[-1].filename}, line {own[-1].lineno}, in {own[-1].name}"
        return f"{self._name}, in its {action}"


def _package_path(module: str) -> str:
    spec = importlib.util.find_spec(module.replace(":", ".").partition(".")[0])
    if spec is None:
        return module
    if folders := spec.submodule_search_locations:
        return f"{next(iter(folders))}/"
    return spec.origin or module


def _import_file(path: str) -> object:
    """Import a file under its own name, so that its classes pickle, unless a library has that."""
    name = Path(path).stem.replace(".", "_")
    found = None if name in sys.modules else importlib.util.find_spec(name)
    if not found or found.origin != os.fspath(path):
        name = f"{name}_engine"
    spec = importlib.util.spec_from_loader(name, SourceFileLoader(name, path))
    assert spec and spec.loader
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _own_failure(error: BaseException) -> BaseException | None:
    """Pick this rank's error, if it had one. DCP raises every rank's error on all ranks."""
    if type(error).__name__ != "CheckpointException":  # Checking by class would import DCP.
        return error
    return errors_by_rank(error).get(dist.get_rank())


def _exit_code(cause: BaseException, action: str) -> int:
    if action == "import" or isinstance(cause, _MISTAKES):
        return UsageError.exit_code
    unreachable = isinstance(cause, OSError) and not isinstance(cause, FileNotFoundError)
    if action == "save" or unreachable:
        return StorageError.exit_code
    return DataError.exit_code
