"""A drill's notes in its run folder, for `--resume` and for the attempt after a restart.

They never say which checkpoint is the newest: only the checkpoints themselves do.
"""

import msgspec
from msgspec import Struct, field

from ckptbench.analysis.schema import Result
from ckptbench.checkpoints.marker import RUN_PREFIX
from ckptbench.commands.drill.timeline import Timeline
from ckptbench.errors import UsageError
from ckptbench.planning.config import Config
from ckptbench.textfile import parse_stored_json
from ckptbench.transfer.store import OpenStore
from ckptbench.units import GIB
from ckptbench.workloads.kinds import AnyWork

JOURNAL = ".ckptbench-drill.json"
FORMAT_VERSION = 1
# A restart follows within minutes, so its folder is among the newest.
_MOST_SEARCHED = 50


class Source(Struct):
    """The checkpoint, of another run, that this one began from."""

    location: str
    step: int


class Journal(Struct, kw_only=True):
    format_version: int = FORMAT_VERSION
    config: Config
    work: AnyWork
    source: Source | None = None
    fired: list[int] = []
    attempts: int = 0
    job_names: list[str] = []
    result: Result | None = None
    """The result so far, which is kept only where an outside launcher restarts the command."""
    timeline: Timeline = field(default_factory=Timeline)
    ended: bool = False
    has_own_strategy: bool | None = None

    def reopened(self) -> "Journal":
        """Copy the journal for a new command, which has its own result, clock and engine."""
        return Journal(
            config=self.config,
            work=self.work,
            source=self.source,
            fired=self.fired,
            attempts=self.attempts,
        )


def write_journal(store: OpenStore, run_folder: str, journal: Journal) -> None:
    store.backend.publish(f"{run_folder}/{JOURNAL}", memoryview(msgspec.json.encode(journal)))


def read_journal(store: OpenStore, run_folder: str) -> Journal | None:
    key, damage = f"{run_folder}/{JOURNAL}", None
    for data in store.read_published(key, GIB):
        try:
            return _decode(data, store.backend.url(key))
        except UsageError as error:
            damage = damage or error
    if damage:
        raise damage
    return None


def _decode(data: bytes, name: str) -> Journal:
    document = parse_stored_json(data, name)
    if isinstance(document, dict) and document.get("format_version", 1) != FORMAT_VERSION:
        raise UsageError(f"{name} has another format version; upgrade ckptbench to read it")
    try:
        return msgspec.convert(document, Journal, str_keys=True)
    except msgspec.ValidationError as error:
        raise UsageError(f"{name} is damaged: {error}") from None


def find_attempt(
    store: OpenStore, job_names: set[str], only: str | None
) -> tuple[str, Journal] | None:
    """Find the run folder and the journal that an earlier attempt of this very job left."""
    if only:
        folders = [only]
    else:
        folders = [name for name in store.backend.folders("") if name.startswith(RUN_PREFIX)]
    for folder in reversed(folders[-_MOST_SEARCHED:]):
        try:
            journal = read_journal(store, folder)
        except UsageError:
            continue
        if journal and journal.result and job_names & set(journal.job_names):
            return folder, journal
    return None
