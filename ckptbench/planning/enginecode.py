"""Find the code of a user's own engine from what was typed, without running any of it."""

import os
import re
from collections.abc import Sequence
from importlib.machinery import PathFinder
from importlib.metadata import entry_points
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

from msgspec import Struct

from ckptbench.errors import UsageError, unknown_name
from ckptbench.specs.engines import ENGINES

ENTRY_POINT_GROUP = "ckptbench.engines"


class EngineCode(Struct, frozen=True, kw_only=True):
    """Where ranks import an engine from. It comes from the command alone, and is never stored."""

    file: str | None = None
    module: str | None = None
    """The module as `package.module`, or as `package.module:object` from an entry point."""
    folder: str | None = None
    """Imports are also looked for here."""


class EngineChoice(NamedTuple):
    name: str
    """The engine's name in case ids, results and manifests."""
    code: EngineCode | None = None
    """`None` for a built-in engine."""


def choose_engines(typed: Sequence[str]) -> dict[str, EngineChoice]:
    """Resolve each value of `--engine`. Files of one name are told apart by their folders."""
    choices = {text: _choose(text) for text in typed}
    files = {code.file for _, code in choices.values() if code and code.file}
    for text, (name, code) in choices.items():
        twins = [file for file in files if os.path.basename(file) == name]
        if code and code.file and len(twins) > 1:
            choices[text] = EngineChoice(
                os.path.relpath(code.file, os.path.commonpath(twins)), code
            )
    return choices


def choose_reader(saved_by: str, typed: str | None) -> EngineChoice:
    """Pick the engine that loads a kept checkpoint. The stored name never selects any code."""
    chosen = _choose(typed) if typed else None
    if saved_by in ENGINES:
        if chosen and chosen.name != saved_by:
            raise UsageError(f"--engine differs from the checkpoint's, which is {saved_by}")
        return EngineChoice(saved_by)
    if not chosen or not chosen.code:
        raise UsageError(
            f"this checkpoint was saved by the engine '{saved_by}', which is not built in, and no "
            "code is run because a checkpoint names it; give that engine's file or module with "
            "--engine"
        )
    return chosen


def _choose(typed: str) -> EngineChoice:
    if typed in ENGINES:
        return EngineChoice(typed)
    if typed.lower().endswith(".py") or "/" in typed:
        path = Path(os.path.abspath(os.path.expanduser(typed)))
        _check_syntax(path)
        return EngineChoice(path.name, EngineCode(file=str(path), folder=str(path.parent)))
    plugins = {plugin.name.lower(): plugin for plugin in entry_points(group=ENTRY_POINT_GROUP)}
    if plugin := plugins.get(typed.lower()):
        return EngineChoice(plugin.name, EngineCode(module=plugin.value))
    package = typed.partition(".")[0]  # To look for a module inside it would import it.
    if re.fullmatch(r"\w+(\.\w+)*", typed) and (
        find_spec(package) or PathFinder.find_spec(package, [os.getcwd()])
    ):
        return EngineChoice(typed, EngineCode(module=typed, folder=os.getcwd()))
    error = unknown_name("engine", typed, [*ENGINES, *plugins])
    raise UsageError(f"--engine: {error} (your own is FILE.py, or an installed module)")


def _check_syntax(path: Path) -> None:
    try:
        compile(path.read_bytes(), path, "exec", dont_inherit=True)
    except OSError as error:
        raise UsageError(f"--engine: cannot read {path}: {error.strerror}") from None
    except SyntaxError as error:
        raise UsageError(f"{path}, line {error.lineno or 1}: SyntaxError: {error.msg}") from None
    except ValueError as error:
        raise UsageError(f"{path} is no Python source: {error}") from None
