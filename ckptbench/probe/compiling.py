"""Stay out of `torch.compile`, so that a job gains no graph and no graph break from the probe."""

from __future__ import annotations

import sys
from types import CodeType, FunctionType
from typing import Any, Callable, Iterator

is_tracing: Callable[[], bool] = bool
"""Whether Dynamo is reading the caller. A wrapper then only calls through, and leaves no trace."""


def attach() -> None:
    """Tell Dynamo never to compile the probe's code as a frame of its own."""
    global is_tracing
    torch: Any = sys.modules["torch"]
    is_tracing = getattr(getattr(torch, "compiler", None), "is_dynamo_compiling", bool)
    frames = torch._C._dynamo.eval_frame
    for code in _own_code():
        if hasattr(frames, "set_code_exec_strategy"):
            skip, default = frames._FrameAction.SKIP, frames._FrameAction.DEFAULT
            # What a wrapper calls is the job's, and may be compiled. What the rest calls is ours.
            callees = default if code.co_name == "recorded" else skip
            frames.set_code_exec_strategy(code, frames._FrameExecStrategy(skip, callees))
        else:
            frames.skip_code(code)


def _own_code() -> Iterator[CodeType]:
    package = __name__.rpartition(".")[0]
    for name, module in list(sys.modules.items()):
        if name.startswith(f"{package}."):
            yield from _code_in(module, name)


def _code_in(namespace: object, module_name: str) -> Iterator[CodeType]:
    for value in vars(namespace).values():
        if getattr(value, "__module__", None) != module_name:
            continue
        if isinstance(value, FunctionType):
            yield from _with_nested(value.__code__)
        elif isinstance(value, type):
            yield from _code_in(value, module_name)


def _with_nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _with_nested(constant)
