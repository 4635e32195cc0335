"""The helper that the manual's mends share."""

import os
from pathlib import Path


def sync(path):
    """Sync a file or a folder with all that it holds, and then its name."""
    path = Path(path)
    for each in (*path.rglob("*"), path, path.parent):
        descriptor = os.open(each, os.O_RDONLY)
        os.fsync(descriptor)
        os.close(descriptor)


def newest(folder, pattern, marker):
    """Find the newest of the folders such as `step-*` that hold the marker."""
    whole = [path.parent for path in Path(folder).glob(f"{pattern}/{marker}")]
    return max(whole, key=lambda path: int(path.name.rpartition("-")[2]), default=None)
