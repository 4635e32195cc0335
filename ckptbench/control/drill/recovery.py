"""What a restart finds on storage: the checkpoint to resume from, and what is in its way."""

from collections.abc import Iterable

from ckptbench.analysis.schema import Fault, Leftovers
from ckptbench.checkpoints.steps import Checkpoints
from ckptbench.errors import CkptbenchError, DataError, Notice
from ckptbench.runfolders.removal import abort_uploads
from ckptbench.transfer.store import Store


class Recovery:
    def __init__(self, store: Store, folder: str, notice: Notice) -> None:
        self._backend, self._folder, self._notice = store.backend, folder, notice
        self._checkpoints = Checkpoints(store, folder)

    def survey(self, faults: Iterable[Fault], corrupt: list[str]) -> list[int]:
        """Clear away what is torn. Returns the committed steps, whose newest has all its files."""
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
                self._notice(f"step {step} never committed, so it is removed")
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

    def set_aside(self, step: int, error: CkptbenchError) -> str:
        """Keep a corrupt checkpoint as evidence, where no restart or retention sees it."""
        place = self._checkpoints.set_aside(step)
        self._notice(f"step {step} is corrupt, so the one before it is tried")
        return f"{error}\nstep {step} is kept as evidence in {place}"
