"""What the coordinator asks of the ranks, and what rank 0 reports back."""

import functools
import sys
from collections import Counter
from collections.abc import Callable, Sequence
from itertools import groupby

from msgspec import Struct, structs

from ckptbench.analysis.schema import EndpointUse, Load, RankInfo, Requests, Save, StorageInfo
from ckptbench.planning.config import Config
from ckptbench.planning.enginecode import EngineCode
from ckptbench.planning.secrets import rewritten
from ckptbench.planning.targets import Target
from ckptbench.specs.stores import NOWHERE
from ckptbench.specs.storesettings import TransferSettings
from ckptbench.workloads.kinds import AnyWork

Seating = tuple[tuple[int, int, int], ...]
"""Runs of ranks: the first host, the number of hosts, and the ranks on each. It travels to every
rank, and for equal hosts is one run."""


def seating_of(hosts: Sequence[int]) -> Seating:
    runs: list[tuple[int, int, int]] = []
    for host, ranks in groupby(hosts):
        each = len(list(ranks))
        if runs and (runs[-1][0] + runs[-1][1], runs[-1][2]) == (host, each):
            runs[-1] = runs[-1][0], runs[-1][1] + 1, each
        else:
            runs.append((host, 1, each))
    return tuple(runs)


@functools.lru_cache(maxsize=2)
def hosts_of(seating: Seating) -> Sequence[int]:
    """List the index of each rank's host."""
    return tuple(
        host
        for first, count, each in seating
        for host in range(first, first + count)
        for _ in range(each)
    )


class OwnFolders(Struct, frozen=True):
    """Under `--node-local`: the hosts that must make the run's folder, and its first files."""

    hosts: frozenset[int]
    files: dict[str, str]


class Assignment(Struct, frozen=True, kw_only=True):
    config: Config
    location: Target
    """The case's folder."""
    work: AnyWork
    engine_code: EngineCode | None = None
    has_own_strategy: bool | None = None
    """What an earlier attempt found out about the engine, so that a restart needs no trial save."""
    first_step: int = 1
    """The step of the first save. A case that is measured again goes on counting."""
    round: int = 1
    elapsed_s: float = 0.0
    """The time since the case began, if it is measured again."""
    between: str | None = None
    """The user's command, to run on each host before the loads."""
    restore_steps: list[int] = []
    """Load these kept checkpoints, and save nothing."""
    saved: AnyWork | None = None
    """How that checkpoint was divided, if not as `work`."""
    scratch: str = ""
    """The staging folder on each host, for a case that has one."""
    seating: Seating = ()
    shift: int = 0
    """Each process plays a rank that lies this many hosts further on."""
    own_folders: OwnFolders | None = None
    resume_step: int | None = None
    source: Target | None = None
    """Where a drill finds `resume_step`, if not in `location`."""
    retained: list[int] = []
    """The committed steps in `location`."""
    crash_at: int | None = None

    @property
    def hosts(self) -> Sequence[int]:
        return hosts_of(self.seating)

    def rewritten(self, rewrite: Callable[[str], str]) -> "Assignment":
        """Conceal its secrets for the way to the ranks, or reveal them there."""
        return structs.replace(
            self,
            location=rewritten(self.location, rewrite),
            source=self.source and rewritten(self.source, rewrite),
            between=self.between and rewrite(self.between),
        )

    @property
    def calibrating(self) -> bool:
        """Whether the storage is taken out, so that there is nothing to audit or verify."""
        return self.location.backend == NOWHERE.name

    def players(self, shift: int) -> list[int]:
        """List the process that holds the tensors of each rank of the work."""
        ranks = range(self.config.ranks)
        # An opaque engine may name its files by the rank of the process.
        if len(set(self.hosts)) < 2 or self.config.node_local or self.config.engine_spec.is_opaque:
            return list(ranks)
        by_host = sorted(ranks, key=self.hosts.__getitem__)
        turn = shift * max(Counter(self.hosts).values()) % len(ranks)
        player_of = dict(zip(by_host[turn:] + by_host[:turn], by_host, strict=True))
        return [player_of[rank] for rank in ranks]

    @property
    def swaps_hosts(self) -> bool:
        """Whether ranks load another host's files. A framework cannot then go on saving."""
        config = self.config
        return not self.restore_steps and (config.engine_spec.is_ceiling or not config.duration_s)

    def commits(self, rank: int) -> bool:
        """Tell whether a rank commits: rank 0, or under `--node-local` each host's first."""
        if self.config.node_local:
            return rank == self.hosts.index(self.hosts[rank])
        return rank == 0

    @property
    def needs_writer_process(self) -> bool:
        config = self.config
        ours = config.strategy_spec.needs_process and not config.delegates
        return ours and not self.restore_steps

    def save_steps(self) -> range:
        """List the steps to save. Under `--duration` they go on until the clock ends them."""
        measured = sys.maxsize // 2 if self.config.duration_s else self.config.iterations
        count = 0 if self.restore_steps else self.config.warmup + measured
        return range(self.first_step, self.first_step + count)

    def is_warmup(self, step: int) -> bool:
        return step < self.first_step + self.config.warmup

    def load_steps(self) -> list[int]:
        """List the steps to load: those that retention leaves, oldest first, and round again."""
        count = self.config.iterations
        if self.calibrating and (not self.config.engine_spec.is_ceiling or self.scratch):
            return []  # These need real bytes to parse.
        if self.restore_steps or not self.config.has_loads:
            return self.restore_steps * count
        kept = self.save_steps()[-min(count, self.config.keep_last or count) :]
        return [kept[index % len(kept)] for index in range(count)]


class Sample(Struct, kw_only=True, tag=True):
    """One save or load, over all ranks."""

    save: Save | None = None
    load: Load | None = None
    requests: list[Requests]
    endpoints: list[EndpointUse] = []
    ranks: list[RankInfo]
    storage: StorageInfo
    files: int | None = None
    """The number of files in a save's checkpoint."""
    problems: dict[str, str] = {}
    """What a load brought back wrong, by file name."""


class ReadAssignment(Struct, frozen=True, kw_only=True):
    """One load of files that ckptbench did not write. Its secrets are concealed."""

    config: Config
    location: Target
    sizes: dict[str, int]
    seating: Seating
    between: str | None
    elapsed_s: float
    is_bounded: bool
    """The ranks hold only a part at a time."""
    uses_safetensors: bool

    @property
    def hosts(self) -> Sequence[int]:
        return hosts_of(self.seating)


class ReadSample(Struct):
    sample: Sample
    checksums: list[dict[str, int]]
    """Each rank's, by file."""


class Milestone(Struct, tag=True):
    """All ranks of a drill are `ready`, `training`, `trained` or `verified`."""

    name: str
    has_own_strategy: bool


class Stepped(Struct, tag=True):
    step: int
    seconds: float


class Firing(Struct, tag=True):
    """The last words of a rank that the drill is about to crash, or its call for a preemption."""


class Preemption(Struct, tag=True):
    """After a notice the ranks have `agreed`, are `saving`, have `saved`, or are `done`."""

    name: str
    step: int


RankReport = Sample | Milestone | Stepped | Firing | Preemption


class Probe(Struct):
    """Asks each host whether it sees the storage that the coordinator sees."""

    settings: TransferSettings
    folder: Target
    key: str
    """A file that the coordinator sees in the folder."""
    exchange: str | None
    """If set, each host writes this to a file, which the next one reads."""
    seating: Seating

    @property
    def hosts(self) -> Sequence[int]:
        return hosts_of(self.seating)


class HostFinding(Struct):
    host: int
    name: str
    problem: str | None


class SearchOrder(Struct, frozen=True):
    """Asks the ranks to find a case's concurrency."""

    assignment: Assignment
    most_connections: int


class Choice(Struct, frozen=True):
    """What they have found, by the names in `Config`."""

    concurrency: int
    part_size_bytes: int
    load_concurrency: int
    load_part_size_bytes: int
