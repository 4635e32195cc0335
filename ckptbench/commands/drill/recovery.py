"""What a restart finds on storage: the checkpoint to resume from, and what is in its way."""

from collections.abc import Iterable

from ckptbench.analysis.schema import Fault, Leftovers
from ckptbench.checkpoints.kept import lost
from ckptbench.checkpoints.manifest import MANIFEST
from ckptbench.checkpoints.steps import Checkpoints
from ckptbench.errors import CkptbenchError, DataError, Notice
from ckptbench.runner.removal import abort_uploads
from ckptbench.transfer.store import OpenStore


class Recovery:
    def __init__(self, store: OpenStore, folder: str, notice: Notice) -> None:
        self._backend, self._folder, self._notice = store.backend, folder, notice
        self._checkpoints, self._listing_lag = Checkpoints(store, folder), store.listing_lag
        self._newest_step = 0

    def expect(self, step: int) -> None:
        """Note that a step has committed. From now on it must be there, or a newer one."""
        self._newest_step = step

    def survey(self, faults: Iterable[Fault], corrupt: list[str]) -> list[int]:
        """Remove torn checkpoints, and list the committed steps. The newest has all its files."""
        self._listing_lag.wait(self._folder)
        self._check_newest(corrupt)
        checkpoints, left = self._checkpoints, Leftovers()
        left.open_uploads = abort_uploads(self._backend, self._folder, self._notice)
        for step in checkpoints.steps():
            if checkpoints.is_committed(step):
                left.committed_steps.append(step)
                continue
            # MinIO goes on listing the empty folder of an upload that was cut off.
            if sizes := self._backend.listing(checkpoints.folder(step)):
                left.torn_steps.append(step)
                left.torn_files += len(sizes)
                left.torn_bytes += sum(sizes.values())
                self._notice(f"step {step} has no {MANIFEST}, so it is removed")
            checkpoints.remove(step)
        for fault in faults:
            fault.left = fault.left or left
        steps = list(left.committed_steps)
        while steps:
            try:
                checkpoints.audit(checkpoints.manifest(steps[-1]))
                break
            except DataError as error:
                corrupt.append(self.set_aside(steps.pop(), error))
        return steps

    def _check_newest(self, corrupt: list[str]) -> None:
        """Tell a checkpoint that the storage has lost from one that never committed."""
        checkpoints, step = self._checkpoints, self._newest_step
        self._newest_step = 0
        if not step:
            return
        steps = checkpoints.steps()
        if any(checkpoints.is_committed(each) for each in steps if each >= step):
            return
        error = lost(self._backend.url(self._folder), [step])
        corrupt.append(self.set_aside(step, error) if step in steps else str(error))

    def set_aside(self, step: int, error: CkptbenchError) -> str:
        """Keep a corrupt checkpoint as evidence, where no restart or retention sees it."""
        place = self._checkpoints.set_aside(step)
        self._notice(f"step {step} is corrupt, so the one before it is tried")
        return f"{error}\nstep {step} is kept as evidence in {place}"
