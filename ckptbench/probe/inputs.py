"""What goes into each optimizer step of a drilled job. A resume must repeat all of it."""

from __future__ import annotations

import sys
import threading
from collections import deque
from collections.abc import Mapping
from typing import Any, Callable

from . import jobstate, process
from .call import Call, Given, Role
from .fingerprints import digest, digests_of, optimizer_of, tensors_in
from .traits import field, kind_of

_MODULE, _LOADER = "torch.nn.modules.module", "torch.utils.data.dataloader"
INPUT_CALLS = (
    Call(_MODULE, "Module.__call__", Role.FORWARD),
    Call("torch.autograd", "backward", Role.BACKWARD),
    Call(_LOADER, "_BaseDataLoaderIter._reset", Role.NEW_EPOCH),
    Call(_LOADER, "_BaseDataLoaderIter._next_index", Role.NEXT_INDICES),
    Call(_LOADER, "_BaseDataLoaderIter.__next__", Role.NEXT_BATCH),
    Call(_MODULE, "Module.state_dict", Role.CAPTURE),
    Call("torch.optim.optimizer", "Optimizer.state_dict", Role.CAPTURE),
)
_MOST_TENSORS, _MOST_WRAPPERS, _FIRST_STEPS_IN_DETAIL = 256, 8, 3
_NOTES = "_ckptbench_notes"
"""The attribute in which a DataLoader's iterator keeps what is noted of it."""


class _Epoch:
    """One pass of a DataLoader. Its workers draw indices ahead, and deliver them in that order."""

    def __init__(self) -> None:
        self.indices: deque[Any] = deque()
        self.has_fed_a_step = False


class _Depth(threading.local):
    count = 0


class Inputs:
    def __init__(self, guarded: Callable[..., None]) -> None:
        """`guarded` runs a part of the work, and gives that part up if it fails."""
        self._guarded, self._depth = guarded, _Depth()
        self._called: set[int] = set()
        self._steps = 0
        self._objects: jobstate.Objects | None = None
        self._follows_a_save = self._wants_detail = False
        self._start_a_step()

    def _start_a_step(self) -> None:
        self._batches: deque[tuple[int, str]] = deque(maxlen=_MOST_TENSORS)
        self._losses: list[Any] = []
        self._scale: Any = None
        self._drawn: tuple[Any, _Epoch, Any] | None = None
        self._notes: dict[str, Any] = {}

    def note_save(self) -> None:
        """A resume may start at the next step, so that one is looked at in detail."""
        self._follows_a_save = self._wants_detail = True
        self._notes.pop("tensors", None)

    def note_load(self) -> None:
        """What ran before was a warm-up."""
        self._steps = 0
        self._notes.pop("tensors", None)

    def note_scale(self, scale: Any) -> None:
        self._scale = scale

    def enter(self, role: Role, given: Given, *, is_evaluating: bool) -> None:
        if role is Role.FORWARD and not (self._depth.count or is_evaluating):
            self._guarded("the batches", self._note_forward, given)
        elif role is Role.BACKWARD and not process.is_in_backward():
            self._guarded("the loss", self._note_loss, given.get(0, "tensors"))
        elif role is Role.NEW_EPOCH:
            setattr(given.args[0], _NOTES, _Epoch())
        elif role is Role.CAPTURE and hasattr(given.args[0], "param_groups"):
            self.note_save()
        elif role is Role.CAPTURE:  # An EMA may ask for a model's state at every step.
            self._follows_a_save = True
        self._depth.count += role in (Role.FORWARD, Role.NEXT_BATCH)

    def leave(self, role: Role, given: Given, result: Any, *, is_evaluating: bool) -> None:
        self._depth.count -= role in (Role.FORWARD, Role.NEXT_BATCH)
        if role in (Role.NEXT_INDICES, Role.NEXT_BATCH) and result is not None:
            epoch = vars(given.args[0]).setdefault(_NOTES, _Epoch())
            if role is Role.NEXT_INDICES:
                epoch.indices.append(result)
            elif epoch.indices:
                indices = epoch.indices.popleft()
                if sys.modules["torch"].is_grad_enabled() and not is_evaluating:
                    self._drawn = indices, epoch, given.args[0]._index_sampler

    def take(self, trained: Any) -> dict[str, Any]:
        """Give all that went into the step which begins now, and start on the next."""
        optimizer, notes = optimizer_of(trained), self._notes
        if self._is_in_detail and "tensors" not in notes:
            notes["is_after_forward"] = True
            self._guarded("the buffers", self._note_tensors, None)

        def note(name: str, find: Callable[[], Any]) -> None:
            self._guarded(f"the {name}", lambda: notes.update({name: find()}))

        scale = (
            self._scale if optimizer is trained else getattr(trained.optimizer, "cur_scale", None)
        )
        if scale is not None:
            note("scale", lambda: float(scale))
        note("hyperparameters", lambda: jobstate.hyperparameters(optimizer))
        note("generators", jobstate.generators)
        if self._losses:
            note("loss", lambda: sum(map(float, self._losses)) / (notes.get("scale") or 1))
        note("drawn", self._describe_draw)
        if objects := self._objects:
            note("forecasts", lambda: jobstate.forecasts(objects, optimizer))
        notes.update(batches=list(self._batches), follows_a_save=self._follows_a_save)
        self._steps, self._objects = self._steps + 1, None
        self._follows_a_save = self._wants_detail = False
        self._start_a_step()
        return notes

    @property
    def _is_in_detail(self) -> bool:
        return self._wants_detail or self._steps < _FIRST_STEPS_IN_DETAIL

    def _note_forward(self, given: Given) -> None:
        module, *arguments = given.args
        # A module with no parameters is a transform or a loss. A backward pass may repeat a part.
        if process.is_in_backward() or next(module.parameters(), None) is None:
            return
        self._called.add(id(module))
        if (
            self._is_in_detail
            and "tensors" not in self._notes
            and sys.modules["torch"].is_grad_enabled()
        ):
            self._guarded("the buffers", self._note_tensors, module)
        values = [dict(each) if isinstance(each, Mapping) else each for each in arguments]
        tensors = [each for _, each in tensors_in([values, given.kwargs]) if each.grad_fn is None]
        self._batches += zip((each.numel() for each in tensors), digests_of(tensors))

    def _note_tensors(self, forward: Any) -> None:
        objects = jobstate.live_objects()
        self._notes["tensors"] = jobstate.untrained_tensors(objects, forward, self._called)
        self._objects = objects._replace(modules=[], optimizers=[])

    def _note_loss(self, tensors: Any) -> None:
        self._losses += (each.detach() for _, each in tensors_in(tensors) if each.numel() == 1)

    def _describe_draw(self) -> dict[str, Any] | None:
        """Describe the last batch that a DataLoader gave for this step."""
        if not self._drawn:
            return None
        indices, epoch, sampler = self._drawn
        is_first, epoch.has_fed_a_step = not epoch.has_fed_a_step, True
        indices = indices.tolist() if hasattr(indices, "tolist") else indices
        listed = indices if isinstance(indices, (list, tuple)) else [indices]
        if not all(hasattr(each, "__index__") for each in listed):  # As with an IterableDataset.
            return None
        return {
            "indices": digest([int(each) for each in listed]),
            "starts_an_epoch": is_first,
            "order": _order_of(sampler),
        }


def _order_of(sampler: Any) -> str:
    """Look inside batch samplers and their wrappers for the one that picks the samples."""
    for _ in range(_MOST_WRAPPERS):
        inner = (field(sampler, name) for name in ("batch_sampler", "sampler"))
        sampler = next((each for each in inner if each is not None), sampler)
    if kind_of(sampler) in ("SequentialSampler", "range") or field(sampler, "shuffle") is False:
        return "fixed"
    is_shuffled = kind_of(sampler).endswith(("RandomSampler", "DistributedSampler"))
    return "shuffled" if is_shuffled and not field(sampler, "replacement") else "random"
