"""The state that a drilled job holds outside its optimizers: modules, schedules and generators."""

from __future__ import annotations

import copy
import gc
import sys
import warnings
from contextlib import suppress
from types import SimpleNamespace
from typing import Any, Collection, Iterator, NamedTuple

from . import process
from .fingerprints import digest, digests_of
from .traits import field, kind_of

_FORECAST_STEPS = 1024
_DDP_SYNCS_BUFFERS = ("broadcast_buffers", "forward_sync_buffers")


class Objects(NamedTuple):
    modules: list[Any]
    optimizers: list[Any]
    schedulers: list[Any]


def live_objects() -> Objects:
    """Ask the garbage collector, which also knows deep copies such as an EMA."""
    torch: Any = sys.modules["torch"]
    bases = torch.nn.Module, torch.optim.Optimizer, torch.optim.lr_scheduler.LRScheduler
    everything = gc.get_objects()
    kinds = {kind for kind in set(map(type, everything)) if issubclass(kind, bases)}
    found = [each for each in everything if type(each) in kinds]
    return Objects(*([each for each in found if isinstance(each, base)] for base in bases))


def untrained_tensors(
    objects: Objects, forward: Any, called: Collection[int]
) -> list[dict[str, Any]]:
    """Fingerprint what no optimizer updates. `forward` is the module that is about to train."""
    groups = (group for each in objects.optimizers for group in field(each, "param_groups") or ())
    trained = {id(parameter) for group in groups for parameter in group["params"]}
    modules = [each for each in objects.modules if field(each, "_modules") is not None]
    children = {id(child) for each in modules for child in each._modules.values()}
    entries, tensors, seen = [], [], set(trained)
    roots = [each for each in modules if id(each) not in children]
    for root in sorted(roots, key=lambda root: not _is_the_model(root, forward, trained)):
        is_model = _is_the_model(root, forward, trained)
        # DeepSpeed and Megatron give their optimizers copies of the parameters.
        has_copies = is_model and not any(id(each) in trained for each in root.parameters())
        is_called = any(id(each) in called for each in root.modules())
        for name, tensor, is_buffer in _state_of(root):
            if id(tensor) not in seen and not (has_copies and tensor.requires_grad):
                role = ("buffer" if is_buffer else "frozen") if is_model else "other"
                is_used = is_model or is_called
                entries.append(
                    {"owner": kind_of(root), "name": name, "role": role, "is_used": is_used}
                )
                tensors.append(tensor)
            seen.add(id(tensor))
    return [{**entry, "digest": own} for entry, own in zip(entries, digests_of(tensors))]


def _is_the_model(root: Any, forward: Any, trained: Collection[int]) -> bool:
    if any(id(each) in trained for each in root.parameters()):
        return True
    learns = forward is not None and any(each.requires_grad for each in forward.parameters())
    return learns and any(each is forward for each in root.modules())


def _state_of(root: Any) -> Iterator[tuple[str, Any, bool]]:
    """A buffer that is not persistent is a cache. DDP overwrites other ranks' with rank 0's."""
    group = process.distributed()
    is_overwritten = bool(group and group.get_rank()) and any(
        field(each, name) for each in root.modules() for name in _DDP_SYNCS_BUFFERS
    )
    for prefix, module in root.named_modules():
        for name, tensor in (*module._parameters.items(), *module._buffers.items()):
            is_buffer = name in module._buffers
            is_kept = name not in (field(module, "_non_persistent_buffers_set") or ())
            if tensor is not None and is_kept and not (is_buffer and is_overwritten):
                yield f"{prefix}.{name}".lstrip("."), tensor, is_buffer


def forecasts(objects: Objects, optimizer: Any) -> list[list[float]]:
    """Give the learning rates that an optimizer's schedulers will set in 1, 2, 4... steps.

    A lost schedule may show only at its next milestone. Only copies are stepped.
    """
    own = [each for each in objects.schedulers if field(each, "optimizer") is optimizer]
    return sorted(filter(None, (_forecast(each, optimizer) for each in own)))


def _forecast(scheduler: Any, optimizer: Any) -> list[float]:
    rates: list[float] = []
    if not type(scheduler).__module__.startswith("torch."):  # Its code could change anything.
        return rates
    with suppress(Exception), warnings.catch_warnings():  # It may refuse steps past its end.
        warnings.simplefilter("ignore")
        twin = copy.copy(scheduler)
        groups = [{**group, "lr": float(group["lr"])} for group in optimizer.param_groups]
        twin.optimizer, twin._get_lr_called_within_step = SimpleNamespace(param_groups=groups), True
        for ahead in range(1, _FORECAST_STEPS + 1):
            twin.last_epoch, twin._step_count = twin.last_epoch + 1, twin._step_count + 1
            for group, rate in zip(groups, twin.get_lr()):
                group["lr"] = float(rate)
            if not ahead & (ahead - 1):
                rates.append(groups[0]["lr"])
    return rates


def generators() -> dict[str, str]:
    """Fingerprint the global random generators. CUDA's is read only if the job has started CUDA."""
    torch: Any = sys.modules["torch"]
    states = {"torch": bytes(torch.get_rng_state().tolist())}
    if torch.cuda.is_initialized():
        states["CUDA"] = bytes(torch.cuda.get_rng_state().tolist())
    if "numpy.random" in sys.modules:
        _, words, *rest = sys.modules["numpy.random"].get_state()
        states["NumPy"] = words.tobytes() + repr(rest).encode()
    if "random" in sys.modules:
        states["Python"] = sys.modules["random"].getstate()
    return {name: digest(state) for name, state in states.items()}


def hyperparameters(optimizer: Any) -> list[dict[str, Any]]:
    groups = [
        {str(key): _plain(value) for key, value in each.items()} for each in optimizer.param_groups
    ]
    return [{key: value for key, value in each.items() if value is not None} for each in groups]


def _plain(value: Any) -> Any:
    """Give numbers as a list, and text as a digest, since it may be anything of the user's."""
    if isinstance(value, str):
        return digest(value)
    values = value if isinstance(value, (list, tuple)) else [value]
    is_number = (
        isinstance(each, (int, float)) or getattr(each, "ndim", None) == 0 for each in values
    )
    has_parameters = any(getattr(each, "requires_grad", False) for each in values)
    return (
        [float(each) for each in values]
        if values and all(is_number) and not has_parameters
        else None
    )
