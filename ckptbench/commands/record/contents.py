"""List the tensors of one checkpoint, by name, type and shape."""

import os
import re

from ckptbench.analysis.schema import Content, SavedTensor
from ckptbench.jobs.events import TensorEntry
from ckptbench.jobs.written import Written
from ckptbench.report.document import printable

_DIGITS = re.compile(r"\d+")


def contents_of(written: Written) -> list[Content]:
    """Files that differ only in their ranks share an entry, and so do all files of a DCP folder."""
    second_copies = {act for copies in written.copies for act in copies[1:]}
    entries: dict[object, Content] = {}
    for act in written.calls.acts:
        if act in second_copies:
            continue
        for path, number in act.call.layouts.items():
            if not (layout := act.log.layouts.get(number)):
                continue
            tensors = list(map(_tensor, layout.tensors))
            name = printable(os.path.basename(path))
            is_folder = path not in act.call.files
            key = path if is_folder else (_DIGITS.sub("", name), *tensors)
            while not is_folder and key in entries and act.rank.number in entries[key].ranks:
                key = (key, "again")
            size_bytes = act.call.files.get(path) or _bytes_below(path, written)
            entry = entries.setdefault(
                key, Content(file=name, ranks=[], size_bytes=size_bytes, tensors=[])
            )
            entry.ranks = sorted({*entry.ranks, act.rank.number})
            entry.tensors = _merged(entry.tensors, tensors)
    return list(entries.values())


def _merged(known: list[SavedTensor], more: list[SavedTensor]) -> list[SavedTensor]:
    """Put each new tensor behind the one that it follows in its own rank's list."""
    followers: dict[SavedTensor | None, list[SavedTensor]] = {each: [] for each in known}
    followers[None] = []
    last_known = known[-1] if known else None
    for tensor in dict.fromkeys(more):
        if tensor in followers:
            last_known = tensor
        else:
            followers[last_known].append(tensor)
    return [*followers[None], *(each for t in known for each in (t, *followers[t]))]


def _bytes_below(folder: str, written: Written) -> int:
    shards = (file for file in written.distinct_files if file.path.startswith(f"{folder}/__"))
    return sum(file.size_bytes for file in shards)


def _tensor(entry: TensorEntry) -> SavedTensor:
    is_sharded = entry.own_shape not in (None, entry.shape)
    dtype = entry.dtype.removeprefix("torch.")
    return SavedTensor(printable(entry.name), dtype, entry.shape, is_sharded)
