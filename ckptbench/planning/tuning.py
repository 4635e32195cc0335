"""Part sizes: what each backend allows, and the default that keeps every connection busy."""

from ckptbench.errors import UsageError
from ckptbench.planning.config import Config
from ckptbench.planning.image import PAGE_BYTES
from ckptbench.units import GIB, KIB, MIB, exact_size

# Least, most, and a number that the size must be a multiple of.
_LIMITS = {
    "local": (PAGE_BYTES, GIB, PAGE_BYTES),
    "s3": (5 * MIB, 5 * GIB, 1),
    "gcs": (256 * KIB, 5 * GIB, 256 * KIB),
}
# The choices of a default. Larger parts cost less CPU, and there must be one a connection.
_DEFAULT_MIB = {"local": (16,), "s3": (8, 16, 32)}
# A cloud store caps each connection, so it needs more of them than a disk needs threads.
_STORE_CONCURRENCY = 32


def default_concurrency(backend: str) -> int:
    return Config().concurrency if backend == "local" else _STORE_CONCURRENCY


def part_size_bytes(config: Config, rank_payload_bytes: int) -> int:
    given = config.part_size_bytes
    if not given:
        choices = _DEFAULT_MIB.get(config.backend, (8, 16))
        share_mib = rank_payload_bytes // _STORE_CONCURRENCY // MIB
        return max((mib for mib in choices if mib <= share_mib), default=choices[0]) * MIB
    least, most, multiple = _LIMITS.get(config.backend, (PAGE_BYTES, 5 * GIB, 1))
    if not least <= given <= most or given % multiple:
        rule = f", in multiples of {exact_size(multiple)}" if multiple > 1 else ""
        raise UsageError(
            f"--part-size {exact_size(given)}: {config.backend} takes {exact_size(least)} to "
            f"{exact_size(most)}{rule}"
        )
    return given
