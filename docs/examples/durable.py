"""The code that `ckptbench drill` prints for the tutorial's job."""

import os
import shutil
from contextlib import contextmanager
from pathlib import Path


def sync(*paths):
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        os.fsync(descriptor)
        os.close(descriptor)


def discard(path):
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def publish(temporary, path):
    replaced = path.with_name(f"{path.stem}-being-replaced{path.suffix}")
    if path.is_dir():  # No rename can replace a folder.
        discard(replaced)
        path.rename(replaced)
    temporary.replace(path)
    sync(path.parent)
    if replaced.is_dir():
        discard(replaced.rename(temporary))


@contextmanager
def durable(path):
    """Yield a name for a new file or folder, which becomes `path` once it is synced."""
    path = Path(path)
    temporary = path.with_name(f".{path.name}.partial")
    path.parent.mkdir(parents=True, exist_ok=True)
    discard(temporary)
    yield temporary
    sync(*temporary.rglob("*"), temporary)
    publish(temporary, path)
