"""The ways to read a model, which `--safetensors-load` names."""

from typing import NamedTuple

USERS_FILES = "existing"
"""The workload of a case that loads files which ckptbench did not write."""


class Way(NamedTuple):
    name: str
    title: str
    spellings: dict[str, str]
    """How each program is told to read safetensors so, or as nearly as it can."""


MMAP = Way(
    "mmap",
    "mapped reads",
    {
        "safetensors": "load_file(path), its default",
        "vLLM": "--safetensors-load-strategy lazy",
        "SGLang": "its default",
    },
)
READ = Way(
    "read",
    "plain reads",
    {
        "safetensors": 'load_file(path, backend="pread")',
        "vLLM": "--safetensors-load-strategy eager",
        "SGLang": "--weight-loader-disable-mmap",
    },
)
PREFETCH = Way(
    "prefetch",
    "a prefetch into the page cache",
    {
        "vLLM": "--safetensors-load-strategy prefetch",
        "SGLang": "--weight-loader-prefetch-checkpoints",
    },
)
SHARE = Way(
    "share",
    "one read, shared among the ranks",
    {
        "vLLM": "--load-format fastsafetensors, among the ranks of one server",
        "SGLang": "--load-format fastsafetensors, likewise",
    },
)
WAYS = {way.name: way for way in (MMAP, READ, PREFETCH, SHARE)}
NEED_A_FOLDER = (MMAP.name, PREFETCH.name)
