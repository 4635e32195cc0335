"""Tell when Lustre's striping holds a case to a few of the storage targets."""

import itertools

from ckptbench.analysis.schema import StorageInfo
from ckptbench.units import counted
from ckptbench.workloads.shards import Work

_BULK_SHARE = 0.9
_FEW_TARGETS = 8


def narrowness(work: Work, storage: StorageInfo) -> str | None:
    """Say on how few targets most of a checkpoint lies, unless it can reach half of them."""
    if not storage.striping:
        return None
    written = work.written_by(work.heaviest_ranks()[0])
    sizes = sorted((file.payload_bytes for file in written), reverse=True) or [0]
    layout = [each for each in storage.striping if each.from_bytes <= sizes[0] / 2][-1]
    if layout.count is None or sizes[0] <= layout.size_bytes * layout.count:
        return None
    rank_bytes = sum(sizes)
    large_files = 1 + sum(total < _BULK_SHARE * rank_bytes for total in itertools.accumulate(sizes))
    files = large_files * round(work.payload_bytes() / rank_bytes)
    reach, known = files * layout.count, storage.storage_targets
    few_targets = _FEW_TARGETS if known is None else known / 2
    if reach > few_targets:
        return None
    of_all = "" if known is None else f" of {known}"
    return (
        f"(a count of {layout.count}) puts the {counted(files, 'large file')} of a checkpoint on "
        f"at most {reach}{of_all} storage targets, so this measures only those"
    )
