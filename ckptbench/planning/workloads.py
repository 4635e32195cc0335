"""Find a workload by its name or path, and resolve it for a case."""

import functools
import os
from dataclasses import dataclass
from pathlib import Path

from ckptbench.errors import UsageError, unknown_name
from ckptbench.planning.config import Config
from ckptbench.planning.synthetic import FileGroup, SyntheticWork, known_keys, parse_groups, resize
from ckptbench.textfile import read_toml

AnyWork = SyntheticWork


@dataclass(frozen=True)
class Workload:
    name: str
    description: str
    groups: tuple[FileGroup, ...]

    def resolve(self, config: Config) -> AnyWork:
        size_bytes = config.size_per_rank_bytes
        groups = resize(self.groups, size_bytes) if size_bytes else self.groups
        return SyntheticWork(ranks=config.ranks, groups=groups)


@functools.cache
def preset_files() -> dict[str, Path]:
    package = Path(__file__).parent.parent
    # A wheel holds the presets inside the package; a checkout holds them beside it.
    folder = next(p for p in (package / "workloads", package.parent / "workloads") if p.is_dir())
    return {path.stem: path for path in sorted(folder.glob("*.toml"))}


def load_workload(typed: str) -> Workload:
    """A preset's name wins over a file of that name; `./name` means the file."""
    preset = preset_files().get(typed.lower().replace("_", "-"))
    path = preset or Path(os.path.expanduser(typed))
    if not os.path.exists(path):
        if "/" in typed or path.suffix.lower() in (".toml", ".json"):
            raise UsageError(f"the workload {typed} does not exist")
        raise unknown_name("workload", typed, preset_files())
    document = read_toml(path)
    try:
        values = known_keys(document, ("description", "files"))
        return Workload(
            path.stem, str(values.get("description", "")), parse_groups(values.get("files"))
        )
    except UsageError as error:
        raise UsageError(f"{path}: {error}") from None
