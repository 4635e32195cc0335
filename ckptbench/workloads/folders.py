"""Turn the checkpoint in a user's folder into a workload. Its files decide; a config only helps."""

import re
from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from ckptbench.errors import UsageError
from ckptbench.units import MIB, counted, listed
from ckptbench.workloads import existing, filenames
from ckptbench.workloads.configs import CONFIG, ModelConfig
from ckptbench.workloads.copies import spare_copies
from ckptbench.workloads.dcp_metadata import METADATA
from ckptbench.workloads.existing import SAFETENSORS
from ckptbench.workloads.kinds import FileSizes, Habits, Model, Origin, Workload
from ckptbench.workloads.listing import Entry
from ckptbench.workloads.locate import WHOLE, find_checkpoint
from ckptbench.workloads.tensors import Named, arrange
from ckptbench.workloads.writers import writers_of

# A few small files beside the tensors do not make it a folder of just any files.
_MOSTLY = 0.9
_PICKLED_WEIGHTS = re.compile(r"pytorch_model[^/]*\.bin", re.I)
_FOR_AN_OPTION = "a model, from its config.json, since an option for models was given"


def read_folder(folder: Path, *, as_model: bool, read_as: str | None = None) -> Workload:
    """Read the checkpoint in a folder as a workload.

    With `as_model` the user has asked for a layout or the like, which only tensors can take.
    """
    found = find_checkpoint(Entry(folder), read_as)
    is_training = any(map(filenames.is_training_state, found.files))
    spare = [] if is_training or read_as == WHOLE else spare_copies(found.root, found.files)
    files = {name: found.files[name] for name in found.files.keys() - set(spare)}
    checkpoint = _Checkpoint(found.root, dict(sorted(files.items())), folder)
    workload = checkpoint.workload(as_model=as_model)
    assert workload.origin
    read = found.how + workload.origin.read_as
    left_out = [*found.left_out, *(found.root / name for name in spare)]
    if left_out:
        names = listed([str(path.relative_to(folder)) for path in left_out], 3)
        read += f"; it leaves out {names} (--read-as whole takes every file)"
    origin, habits = workload.origin._replace(read_as=read), None if as_model else _habits(files)
    return replace(workload, name=folder.name, origin=origin, habits=habits)


def _habits(names: Collection[str]) -> Habits | None:
    stack = filenames.stack_of(names)
    return Habits(stack) if stack else None


def one_file(path: Path, name: str) -> Workload:
    if not (size_bytes := path.stat().st_size):
        raise UsageError("it holds no data")
    origin = Origin("one file of that size, which one rank writes", size_bytes)
    return FileSizes(name, "", (size_bytes,), origin=origin, habits=_habits([path.name]))


class _Checkpoint:
    def __init__(self, root: Path, sizes: dict[str, int], given: Path) -> None:
        self._root, self._sizes = root, sizes
        self._total_bytes = sum(sizes.values())
        self._state = [name for name, size in sizes.items() if filenames.is_state(name, size)]
        self._config = ModelConfig.in_folder(root) if CONFIG in sizes else None
        self._nearest_config = ModelConfig.in_folder(root) or ModelConfig.in_folder(given)

    def workload(self, *, as_model: bool) -> Workload:
        if METADATA in self._sizes:
            return self._of_dcp(as_model=as_model)
        if as_model and self._nearest_config:
            with suppress(UsageError):
                origin = Origin(_FOR_AN_OPTION, self._total_bytes if self._state else None)
                return self._nearest_config.model("", origin)
        if not self._total_bytes:
            raise UsageError("it holds no data")
        is_training = any(map(filenames.is_training_state, self._sizes))
        if self._config and not self._state and not is_training:
            return self._config.model("", Origin("a model, from its config.json alone"))
        weights = self._weights()
        rest_bytes = sum(self._sizes[name] for name in set(self._state) - set(weights))
        only_weights = rest_bytes <= (1 - _MOSTLY) * self._total_bytes
        if weights and only_weights and (as_model or not is_training):
            return self._of_weights(weights)
        return self._replayed()

    def _of_dcp(self, *, as_model: bool) -> Workload:
        """Read a DCP folder as tensors if they make up most of its bytes, or else as files."""
        tensors = existing.dcp_tensors(self._root)
        model = self._of_tensors(tensors, "a DCP checkpoint, by the tensors in its metadata")
        planned_bytes = sum(tensor.size_bytes for tensor in model.tensors)
        if as_model or planned_bytes >= _MOSTLY * self._total_bytes - MIB:
            return model
        return self._replayed()

    def _of_weights(self, weights: list[str]) -> Workload:
        paths = [self._root / name for name in weights]
        has_headers = weights[0].lower().endswith(SAFETENSORS)
        stored = existing.safetensors_tensors(paths, self._root) if has_headers else []
        stored_bytes = existing.trained_bytes(stored) or sum(self._sizes[name] for name in weights)
        why = "weights"
        if self._config and self._config.is_quantized:
            why = "quantized weights"
        elif self._config:
            origin = Origin("a model, whose weights match its config.json", self._total_bytes)
            try:
                model = self._config.model("", origin, stored)
            except UsageError as error:
                why = f"weights whose config.json cannot be used ({error})"
            else:
                slack = 0.05 if has_headers else 0.12  # A pickle's size includes its buffers.
                built_bytes = sum(each.size_bytes for each in model.tensors if each.trained)
                if abs(built_bytes - stored_bytes) <= slack * stored_bytes:
                    return model
                why = "weights that do not match their config.json"
        if not has_headers:
            return self._replayed()
        return self._of_tensors(stored, f"{why}, by their safetensors headers")

    def _of_tensors(self, tensors: list[Named], read_as: str) -> Model:
        wrote = max(writers_of(list(self._sizes)), default=0) + 1
        if wrote > 1:
            read_as += f", which {wrote:,} ranks wrote"
        origin = Origin(read_as, self._total_bytes)
        usual_ranks = wrote if wrote > 1 else None
        return Model("", "", arrange(tensors), "none", usual_ranks, origin=origin)

    def _replayed(self) -> Workload:
        files = counted(len(self._sizes), "file")
        writers = writers_of(list(self._sizes))
        if len(self._sizes) == 1:
            read_as = "one file of that size, which one rank writes"
        elif not writers:
            read_as = f"{files}, with their real sizes"
        else:
            where = "on the rank in its name, or else on rank 0" if any(writers) else "on rank 0"
            read_as = f"a training checkpoint of {files}, each with its real size and {where}"
        origin = Origin(read_as, self._total_bytes)
        sizes, names = tuple(self._sizes.values()), tuple(self._sizes)
        return FileSizes("", "", sizes, writers, names, origin=origin)

    def _weights(self) -> list[str]:
        with_headers = [name for name in self._sizes if name.lower().endswith(SAFETENSORS)]
        return with_headers or [name for name in self._sizes if _PICKLED_WEIGHTS.fullmatch(name)]
