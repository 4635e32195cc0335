"""Benchmark checkpoint storage for PyTorch training."""

from ckptbench.version import __version__

TYPE_CHECKING = False  # Importing `typing` would delay the command's handling of Ctrl-C.
if TYPE_CHECKING:
    from ckptbench.analysis.schema import Case, Result
    from ckptbench.api import RunError, load_results, run, to_dataframe, verify
    from ckptbench.errors import CkptbenchError, UsageError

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
    "verify",
]


def __getattr__(name: str) -> object:
    """Load the API at its first use."""
    if name not in __all__:
        raise AttributeError(f"module 'ckptbench' has no attribute '{name}'")
    from ckptbench import api
    from ckptbench.analysis import schema

    return (vars(schema) | vars(api))[name]


def __dir__() -> list[str]:
    return __all__
