"""`--whole-job`: a few processes share out the files of all ranks of a large job."""

from collections.abc import Iterator

from msgspec import structs

from ckptbench.errors import UsageError
from ckptbench.workloads.filesizes import FileSizesWork
from ckptbench.workloads.mlperf import MlperfWork, Zero1Work
from ckptbench.workloads.model import ModelWork
from ckptbench.workloads.shards import MAX_FILES_PER_RANK, FilePlan, Work
from ckptbench.workloads.stackwork import StackWork
from ckptbench.workloads.synthetic import SyntheticWork

JobWork = SyntheticWork | ModelWork | MlperfWork | Zero1Work | FileSizesWork | StackWork


class SharedOutWork(Work, frozen=True, kw_only=True, tag="shared-out"):
    """Each process takes every `ranks`-th rank of the job. Each file is loaded once."""

    whole: JobWork

    @classmethod
    def of(cls, work: "JobWork | SharedOutWork", ranks: int) -> "SharedOutWork":
        whole = work.whole if isinstance(work, SharedOutWork) else work
        if whole.file_count() > MAX_FILES_PER_RANK * ranks:
            raise UsageError(
                f"the whole job's {whole.file_count():,} files are past the limit of "
                f"{MAX_FILES_PER_RANK:,} for each of the {ranks:,} ranks that share them out"
            )
        return cls(ranks=ranks, whole=whole)

    @property
    def job(self) -> Work:
        return self.whole

    def each_file(self, rank: int) -> Iterator[FilePlan]:
        for played in range(rank, self.whole.ranks, self.ranks):
            for file in self.whole.written_by(played):
                yield structs.replace(file, writer=rank)

    def files_of(self, rank: int) -> list[FilePlan]:
        return list(self.each_file(rank))

    @property
    def has_trainer_state(self) -> bool:
        return self.whole.has_trainer_state

    def parameters(self) -> int | None:
        return self.whole.parameters()

    def payload_bytes(self) -> int:
        return self.whole.payload_bytes()

    def file_count(self) -> int:
        return self.whole.file_count()

    def names(self) -> list[str]:
        return self.whole.names()
