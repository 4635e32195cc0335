"""The drill's own files on one host: the probe, and the job's local disk."""

import os
import shutil
from pathlib import Path

from ckptbench.jobs.packing import pack_probe

_PROBE = "drill-probe.zip"


class Scratch:
    def __init__(self, spool: Path) -> None:
        self.spool = spool.resolve()
        self.local = self.spool / "t"
        """The job's `TMPDIR` and its `{local}`. Each trial has its own, until its host is lost."""
        self.created_outside: set[str] = set()
        """The files elsewhere that the job has made in this drill, and not the user."""
        pack_probe(spool / _PROBE)

    @property
    def environment(self) -> dict[str, str]:
        own = os.environ.get("PYTHONPATH", "").split(os.pathsep)
        paths = [str(self.spool / _PROBE), *(p for p in own if p and not p.endswith(_PROBE))]
        return os.environ | {"PYTHONPATH": os.pathsep.join(paths), "TMPDIR": str(self.local)}

    def holds(self, path: str) -> bool:
        return f"{path}/".startswith((f"{self.spool}/", f"{self.local}/"))

    def lose_local_disk(self) -> None:
        shutil.rmtree(self.local, ignore_errors=True)
