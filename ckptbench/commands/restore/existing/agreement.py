"""No pattern is known in a user's files, so their loads are checked against each other."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ckptbench.planning.config import Config


class _First(NamedTuple):
    checksum: int
    rank: int
    load: int


class Agreement:
    def __init__(self) -> None:
        self._firsts: dict[tuple[int, int, str], _First] = {}
        """By `--tp`, the position in it, and the file."""
        self._loads = 0

    def differences(self, config: Config, by_rank: Sequence[Mapping[str, int]]) -> dict[str, str]:
        """Take one load's checksums in. Returns the files that differ, each with how."""
        self._loads += 1
        problems: dict[str, str] = {}
        parts = config.tp or 1
        for rank, checksums in enumerate(by_rank):
            for file, checksum in checksums.items():
                own = _First(checksum, rank, self._loads)
                first = self._firsts.setdefault((parts, rank % parts, file), own)
                if first.checksum != checksum and first.load == own.load:
                    problems.setdefault(file, f"it differs between ranks {first.rank} and {rank}")
                elif first.checksum != checksum:
                    problems.setdefault(file, f"rank {rank} got other bytes than an earlier load")
        return problems
