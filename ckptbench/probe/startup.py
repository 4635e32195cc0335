"""The job's `sitecustomize`: start the probe, and then run the `sitecustomize` that this hides.

Every Python that the job starts runs this file, even one that is too old for the probe.
"""

import os
import sys

_archive = os.path.dirname(__file__)
_can_probe = sys.version_info[:2] >= (3, 8) and "ckptbench_probe" not in sys.modules
try:
    if _can_probe:
        __import__("ckptbench_probe.importhook").importhook.install(_archive)
except Exception as error:
    sys.stderr.write("ckptbench: this process is not recorded: " + repr(error) + "\n")

sys.path[:] = [entry for entry in sys.path if entry != _archive]
if os.environ.get("PYTHONPATH") == _archive + os.pathsep:  # Ray had no PYTHONPATH to append.
    os.environ["PYTHONPATH"] = _archive
    sys.path[:] = [entry for entry in sys.path if entry not in ("", os.getcwd())]
_own_module = sys.modules.pop("sitecustomize")
try:
    __import__("sitecustomize")
except ImportError as error:
    if getattr(error, "name", "sitecustomize") != "sitecustomize":
        raise
finally:
    sys.modules.setdefault("sitecustomize", _own_module)
