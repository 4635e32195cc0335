"""Check the checkpoints of a folder or a bucket, several at a time."""

import itertools
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from datetime import UTC, datetime
from functools import partial
from pathlib import Path

from ckptbench.analysis.schema import CheckedCheckpoint
from ckptbench.errors import MissingError
from ckptbench.integrity import formats, siblings
from ckptbench.integrity.checkpoint import Inspection
from ckptbench.integrity.orders import FileOrder, FileReport
from ckptbench.integrity.parts import Damage
from ckptbench.integrity.reader import Reader
from ckptbench.integrity.scan import scan
from ckptbench.integrity.siblings import Sibling
from ckptbench.probe.stacks import STACKS
from ckptbench.transfer.store import OpenStore
from ckptbench.transfer.tree import root_of
from ckptbench.workloads import filenames
from ckptbench.workloads.inventory import Candidate, Run

Scan = Callable[[Sequence[FileOrder]], list[FileReport]]

_FILES_AT_A_TIME = 256
_STEP_KEYS = ("global_step", "step", "iter_num", "iteration")


def check_files(
    store: OpenStore, sizes: Mapping[str, int], folder_name: str | None
) -> CheckedCheckpoint:
    """Check the structure of one checkpoint, whose files lie in the store's own folder."""
    reader = Reader(store)
    inspection = Inspection(reader, "", sizes, folder_name)
    reports = {each.name: each for each in scan(reader, inspection.orders(), is_quick=True)}
    row = CheckedCheckpoint(name=folder_name or "", place=store.backend.url(""), state="unfinished")
    return inspection.judged(row, reports, is_quick=True)


class Checker:
    def __init__(
        self,
        store: OpenStore,
        *,
        is_quick: bool,
        scan_files: Scan | None = None,
        usual: Sequence[Sibling] = (),
    ) -> None:
        """`usual` stands in for the neighbours of a checkpoint that has none."""
        self._store, self._root, self._is_quick = store, root_of(store), is_quick
        self._usual = list(usual)
        self._reader = Reader(store)
        self._scan = scan_files or partial(scan, self._reader, is_quick=is_quick)

    def check(self, wanted: Sequence[tuple[Run, Candidate]]) -> Iterator[CheckedCheckpoint]:
        counts = itertools.accumulate(len(each.files) for _, each in wanted)
        numbered = zip((count // _FILES_AT_A_TIME for count in counts), wanted, strict=True)
        for _, group in itertools.groupby(numbered, key=lambda pair: pair[0]):
            yield from self._check_together([pair for _, pair in group])

    def put_in_order(self, run: Run) -> None:
        """Place a file such as `last.ckpt` by the step inside it. A copy changes its time."""
        for each in [c for c in run.checkpoints if c.step is None and not c.is_a_folder]:
            if len(run.checkpoints) > 1 and not each.is_numbered:
                each.step = self._step_inside(each)
        if all(each.step is not None for each in run.checkpoints):
            folders = list(dict.fromkeys(each.path.parent for each in run.checkpoints))
            run.checkpoints.sort(key=lambda each: (folders.index(each.path.parent), each.step))

    def row_of(self, candidate: Candidate) -> CheckedCheckpoint:
        """Describe a checkpoint of which nothing has been read."""
        key, changed_s = self.key_of(candidate.path), candidate.last_change_s
        return CheckedCheckpoint(
            name=key or self._root.name,
            place=self._store.backend.url(key),
            stack=_stack_by_name(candidate),
            step=candidate.step,
            size_bytes=candidate.size_bytes,
            files=len(candidate.files),
            written_at=datetime.fromtimestamp(changed_s, UTC) if changed_s else None,
            is_export=candidate.is_export,
            state="unfinished",
        )

    def url_of(self, path: Path) -> str:
        return self._store.backend.url(self.key_of(path))

    def key_of(self, path: Path) -> str:
        return "/".join(path.relative_to(self._root).parts)

    def _check_together(self, group: list[tuple[Run, Candidate]]) -> Iterator[CheckedCheckpoint]:
        inspections = {each: self._inspection(each) for _, each in group if not each.is_temporary}
        orders: list[FileOrder] = []
        self._store.workers.run(
            partial(lambda each: orders.extend(each.orders()), each)
            for each in inspections.values()
        )
        reports = {report.name: report for report in self._scan(orders)}
        for run, candidate in group:
            row = self.row_of(candidate)
            if inspection := inspections.get(candidate):
                own, others = self._sibling(candidate), self._witnesses(run, candidate)
                is_compared = siblings.note_lacking(inspection, own.name, others)
                row = inspection.judged(row, reports, is_quick=self._is_quick)
                row.may_lack_files &= not is_compared
                siblings.with_usual_sizes(row, own, others)
            yield row

    def _inspection(self, candidate: Candidate) -> Inspection:
        folder_name = candidate.root.name if candidate.is_a_folder else None
        sizes = self._sibling(candidate).sizes
        return Inspection(self._reader, self.key_of(candidate.root), sizes, folder_name)

    def _sibling(self, candidate: Candidate) -> Sibling:
        sizes = {name: file.size_bytes for name, file in candidate.files.items()}
        return Sibling(self.key_of(candidate.path), sizes)

    def _witnesses(self, run: Run, candidate: Candidate) -> list[Sibling]:
        return [self._sibling(each) for each in run.neighbours_of(candidate)] or self._usual

    def _step_inside(self, candidate: Candidate) -> int | None:
        key = self.key_of(candidate.path)
        try:
            state = formats.plain_values(key, candidate.size_bytes, self._reader.of(key))
        except (Damage, MissingError):
            return None
        steps = [state.get(name) for name in _STEP_KEYS] if isinstance(state, dict) else []
        return next((step for step in steps if type(step) is int and 0 <= step < 2**53), None)


def _stack_by_name(candidate: Candidate) -> str | None:
    """Name a stack that leaves the files in its checkpoints to others."""
    name = candidate.path.name
    for stack in STACKS.values():
        if stack.registry and re.fullmatch(stack.registry.of_folders, name):
            return stack.title
    writer = filenames.stack_of([name])
    return STACKS[writer].title if writer else None
