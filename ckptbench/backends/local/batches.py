"""Move many small files at once, which costs less than a request for each."""

import resource
from collections.abc import Sequence
from functools import cached_property

from ckptbench.backends.local.batchreader import BatchReader, Read
from ckptbench.backends.local.batchwriter import write_batch
from ckptbench.backends.local.files import PosixFiles

_MOST_IN_A_BATCH = 64


class Batches:
    def __init__(self, files: PosixFiles) -> None:
        self._files = files
        spare_files = resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 4
        self.most_files = max(1, min(_MOST_IN_A_BATCH, spare_files // files.config.concurrency))

    @property
    def can_write(self) -> bool:
        """A batch goes past single requests, which `--inject` and a drill may want to see."""
        meter = self._files.meter
        is_watched = meter.before_transfer or meter.after_request
        return not (is_watched or self._files.ordered_parts)

    @property
    def can_read(self) -> bool:
        return self.can_write and self._files.direct and self._reader is not None

    def write(self, files: Sequence[tuple[str, memoryview]]) -> None:
        write_batch(self._files, files)

    def read(self, reads: Sequence[Read]) -> None:
        """What fails in the batch is read again alone, which adapts to the error or names it."""
        assert self._reader
        failed = self._reader.read(reads)
        for key, offset, into in failed:
            self._files.get(key, offset, into)

    @cached_property
    def _reader(self) -> BatchReader | None:
        files = self._files
        if not (files.direct and files.kind.is_on_own_disk and self.most_files > 1):
            return None
        reader = BatchReader(files.target.place, files.meter, self.most_files)
        return reader if reader.works else None
