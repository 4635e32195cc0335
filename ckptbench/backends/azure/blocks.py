"""One large blob: its parts go up as blocks, which one Put Block List then commits."""

import secrets
from collections.abc import Callable, Sequence
from typing import Protocol

from ckptbench.backends.base import Upload

Stage = Callable[[str, str, memoryview], object]
"""Makes one Put Block, given the blob's key, the block's id and its data."""


class Committer(Protocol):
    def commit(self, key: str, block_ids: Sequence[str]) -> None: ...

    def discard_blocks(self, key: str) -> None: ...


class Blocks(Upload):
    def __init__(self, committer: Committer, stage: Stage, key: str) -> None:
        self._committer, self._stage, self._key = committer, stage, key
        self._own = secrets.token_hex(12)
        self._indexes: list[int] = []

    def put(self, index: int, offset: int, data: memoryview) -> None:
        self._stage(self._key, self._block_id(index), data)
        self._indexes.append(index)

    def finish(self) -> Sequence[str]:
        self._committer.commit(self._key, list(map(self._block_id, sorted(self._indexes))))
        return ()

    def abort(self) -> None:
        self._committer.discard_blocks(self._key)

    def _block_id(self, index: int) -> str:
        """All ids of a blob must have one length."""
        return f"{self._own}{index:08}"
