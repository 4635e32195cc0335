"""Put wrappers around the declared calls. A wrapper always calls through, whatever else fails."""

from __future__ import annotations

import atexit
import functools
import importlib
import inspect
import os
import shutil
import sys
from types import ModuleType
from typing import Any, Callable

from . import compiling
from .call import TRAINING_ROLES, Call, Given, Role
from .copycalls import CopyCalls
from .drill import DrillTracker
from .drillline import ADDRESS_FILE
from .filecalls import wrap_builtin, wrap_file_calls
from .inputs import INPUT_CALLS
from .opencalls import marker_calls, wrap_open
from .stacks import STACKS
from .tracker import Tracker
from .training import TRAINING_CALLS

Function = Callable[..., Any]


class Patcher:
    def __init__(self, archive: str) -> None:
        is_drill = os.path.exists(os.path.join(os.path.dirname(archive), ADDRESS_FILE))
        self._tracker = DrillTracker(archive) if is_drill else Tracker(archive)
        self._archive, self._is_drill = archive, is_drill
        os.register_at_fork(after_in_child=self._tracker.start_afresh)
        atexit.register(self._tracker.close)
        self._found: set[str] = set()
        self._wrappers: set[Function] = set()
        self._calls: dict[str, list[Call]] = {}
        for stack in STACKS.values():
            for call in stack.calls:
                self._calls.setdefault(call.module, []).append(call._replace(stack=stack.name))
        for call in (*TRAINING_CALLS, *(INPUT_CALLS if is_drill else ())):
            self._calls.setdefault(call.module, []).append(call)

    def patch_what_is_imported(self) -> None:
        for name in filter(sys.modules.__contains__, list(self._calls)):
            if not getattr(sys.modules[name].__spec__, "_initializing", False):
                self.patch(sys.modules[name])

    def watches(self, module_name: str) -> bool:
        return module_name == "torch" or module_name in self._calls

    def patch(self, module: ModuleType) -> None:
        if module.__name__ == "torch":
            self._tracker.guarded("syncs and deletions", wrap_file_calls, self._tracker)
            self._tracker.guarded("copies", self._patch_call, shutil, self._tracker.file_copy)
            if not self._is_drill:  # A drill sees the job's system calls.
                self._tracker.guarded("other routes", self._follow_other_routes)
            self._tracker.guarded("steps", self._hook_optimizers)
            self._tracker.guarded("compiled code", compiling.attach)
        calls = self._calls.get(module.__name__, [])
        for call in calls:
            self._tracker.guarded(call.name, self._patch_call, module, call)
        essential = [call for call in calls if call.is_essential]
        if essential and self._found.isdisjoint(call.name for call in essential):
            self._tracker.note_missing(essential[0])

    def _follow_other_routes(self) -> None:
        tracker, copies = self._tracker, CopyCalls(self._tracker)
        wrap_open(tracker)
        for call in (*copies.of_subprocess(), copies.of_system(), *marker_calls(tracker)):
            if call.module == "os":
                wrap_builtin(tracker, call)
            else:
                self._patch_call(importlib.import_module(call.module), call)

    def _hook_optimizers(self) -> None:
        self._tracker.hook_optimizers(sys.modules["torch.optim.optimizer"])

    def _patch_call(self, module: ModuleType, call: Call) -> None:
        *owners, name = call.attribute.split(".")
        try:
            owner = functools.reduce(getattr, owners, module)
            original = inspect.getattr_static(owner, name)
        except AttributeError:
            return
        self._found.add(call.name)
        if original in self._wrappers:  # It is inherited from a class that was wrapped before.
            return
        if isinstance(original, (staticmethod, classmethod)):
            setattr(owner, name, type(original)(self._wrapped(original.__func__, call)))
        else:
            wrapper: Any = self._wrapped(original, call)
            wrapper.__signature__ = inspect.signature(original)  # For `getfullargspec`.
            setattr(owner, name, wrapper)
            self._wrappers.add(wrapper)

    def _wrapped(self, original: Function, call: Call) -> Function:
        if call.role is Role.TRAIN_MODE:
            return _around_train_mode(self._tracker, original)
        if call.role is Role.CONNECT:
            # A drill must be able to end each of the job's processes.
            return original if self._is_drill else self._before_connecting(original, call)
        if call in INPUT_CALLS:
            assert isinstance(self._tracker, DrillTracker)
            return _around_input(self._tracker, original, call.role)
        if call.role in TRAINING_ROLES:
            return _around_training(self._tracker, original, call)
        tracker = self._tracker

        @functools.wraps(original)
        def recorded(*args: Any, **kwargs: Any) -> Any:
            if compiling.is_tracing():
                return original(*args, **kwargs)
            frame = tracker.enter(call, Given(args, kwargs))
            if frame is None:
                return original(*args, **kwargs)
            try:
                result = original(*args, **kwargs)
            except BaseException:
                tracker.leave(frame, None, has_failed=True)
                raise
            tracker.leave(frame, result)
            return result

        return recorded

    def _before_connecting(self, original: Function, call: Call) -> Function:
        @functools.wraps(original)
        def recorded(*args: Any, **kwargs: Any) -> Any:
            assert call.prepare
            self._tracker.guarded(call.name, call.prepare, Given(args, kwargs), self._archive)
            return original(*args, **kwargs)

        return recorded


def _around_training(tracker: Tracker, original: Function, call: Call) -> Function:
    """Wrap a call that tells of a step or of evaluation."""
    name = call.name

    @functools.wraps(original)
    def recorded(*args: Any, **kwargs: Any) -> Any:
        if compiling.is_tracing() or tracker.is_inside:
            return original(*args, **kwargs)
        given, result = Given(args, kwargs), None
        tracker.guarded(name, tracker.steps.enter, call.role, given)
        try:
            result = original(*args, **kwargs)
        finally:
            tracker.guarded(name, tracker.steps.leave, call.role, given, result)
        return result

    return recorded


def _around_input(tracker: DrillTracker, original: Function, role: Role) -> Function:
    """Wrap a call that shows a drill what goes into a step."""

    @functools.wraps(original)
    def recorded(*args: Any, **kwargs: Any) -> Any:
        if compiling.is_tracing() or not tracker.watches_inputs(role):
            return original(*args, **kwargs)
        given, inputs, result = Given(args, kwargs), tracker.inputs, None
        is_evaluating = tracker.steps.evaluations.is_in_a_call
        inputs.enter(role, given, is_evaluating=is_evaluating)
        try:
            result = original(*args, **kwargs)
        finally:
            inputs.leave(role, given, result, is_evaluating=is_evaluating)
        return result

    return recorded


def _around_train_mode(tracker: Tracker, original: Function) -> Function:
    """`Module.train` runs for each submodule, so its wrapper does next to nothing."""

    @functools.wraps(original)
    def recorded(self: Any, mode: bool = True) -> Any:
        if mode and not compiling.is_tracing() and tracker.steps.evaluations.module:
            tracker.steps.evaluations.note_train_mode(self)
        return original(self, mode)

    return recorded
