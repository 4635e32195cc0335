"""What the leader asks of the ranks, and what rank 0 reports back."""

from msgspec import Struct

from ckptbench.analysis.schema import Load, RankInfo, Requests, Save, StorageInfo
from ckptbench.planning.config import Config
from ckptbench.planning.methods import SHARDED_ENGINES
from ckptbench.planning.targets import Target
from ckptbench.planning.workloads.kinds import AnyWork


class Job(Struct, frozen=True, kw_only=True):
    config: Config
    location: Target
    """The case's folder."""
    work: AnyWork
    restore_step: int | None = None
    """Load this kept checkpoint, and save nothing."""
    saved: AnyWork | None = None
    """How that checkpoint was divided, if not as `work`."""
    scratch: str = ""
    """The staging folder on each host, for a case that has one."""

    @property
    def needs_writer_process(self) -> bool:
        ours = self.config.engine not in SHARDED_ENGINES
        return ours and self.config.strategy == "async-process" and self.restore_step is None

    def save_steps(self) -> range:
        count = 0 if self.restore_step is not None else self.config.warmup + self.config.iterations
        return range(1, count + 1)

    def load_steps(self) -> list[int]:
        """The measured checkpoints that retention leaves, oldest first, and round again."""
        count = self.config.iterations
        if self.restore_step is not None:
            return [self.restore_step] * count
        kept = self.save_steps()[-min(count, self.config.keep_last or count) :]
        return [kept[index % len(kept)] for index in range(count)]


class Sample(Struct, kw_only=True):
    """One save or load, over all ranks."""

    save: Save | None = None
    load: Load | None = None
    requests: list[Requests]
    ranks: list[RankInfo]
    storage: StorageInfo
    problems: dict[str, str] = {}
    """What a load brought back wrong, by file name."""
