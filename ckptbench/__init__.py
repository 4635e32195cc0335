"""Benchmark checkpoint storage for PyTorch training."""

from ckptbench.version import __version__

__all__ = ["__version__"]
