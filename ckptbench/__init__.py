"""Benchmark checkpoint storage for PyTorch training."""

from ckptbench.analysis.schema import Case, Result
from ckptbench.api import RunError, load_results, run, to_dataframe
from ckptbench.errors import CkptbenchError, UsageError
from ckptbench.version import __version__

__all__ = [
    "Case",
    "CkptbenchError",
    "Result",
    "RunError",
    "UsageError",
    "__version__",
    "load_results",
    "run",
    "to_dataframe",
]
