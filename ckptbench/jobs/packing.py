"""Copy the probe into one file, which a container or another host can import too."""

import zipfile
from pathlib import Path

from ckptbench import probe


def pack_probe(path: Path) -> None:
    package = Path(probe.__file__).parent
    with zipfile.ZipFile(path, "w") as archive:
        for source in package.rglob("*.py"):
            name = f"ckptbench_probe/{source.relative_to(package)}"
            name = "sitecustomize.py" if source.name == "startup.py" else name
            archive.writestr(name, source.read_bytes())
