"""Before any load, check that a user's files are whole, as `verify --quick` does."""

from ckptbench.checkpoints.steps import damaged
from ckptbench.commands.restore.existing.discovery import Existing
from ckptbench.errors import UsageError
from ckptbench.integrity.checker import check_files
from ckptbench.transfer.store import OpenStore
from ckptbench.workloads import filenames


def check_whole(store: OpenStore, found: Existing) -> int:
    """Raise if a file is damaged or missing. Returns how many data files could not be checked."""
    sizes = found.sizes
    checked = check_files(store, sizes, None if found.is_one_file else found.location.parent()[1])
    if problems := {each.file: f"it {each.what}" for each in checked.flaws if each.file}:
        raise damaged(found.location.shown, problems)
    if not any(sizes.values()):
        raise UsageError(f"there is no checkpoint in {found.location.shown}: it holds no data")
    data = [name for name, size_bytes in sizes.items() if filenames.is_state(name, size_bytes)]
    return len(set(data or sizes) & set(checked.unchecked_files))
