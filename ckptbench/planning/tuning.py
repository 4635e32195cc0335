"""Check a part size against its store, or pick one that keeps every connection busy."""

import math

from ckptbench.errors import UsageError
from ckptbench.planning.config import Config
from ckptbench.specs.stores import StoreKind, client_for
from ckptbench.units import MIB, exact_size

MIRRORED_BELOW_BYTES = MIB
"""Smaller files move between a GPU and the host together, and not one by one."""
STREAM_BYTES = 512 * MIB
"""The most that the parts in flight of a rank hold, under `--stream`."""
# A rank may hold a part for each connection.
_LARGEST_DEFAULT_BYTES = 256 * MIB


def default_concurrency(kind: StoreKind, client: str | None) -> int:
    return client_for(kind, client).default_concurrency or kind.default_concurrency


def part_size_bytes(config: Config, payload_bytes: int) -> int:
    given = config.part_size_bytes or config.client_spec.default_part_bytes
    kind = config.store_kind
    if not given:
        choices = kind.default_parts_mib
        share_mib = payload_bytes // config.ranks // kind.default_concurrency // MIB
        size_bytes = max((mib for mib in choices if mib <= share_mib), default=choices[0]) * MIB
        most_parts = kind.most_parts_in_a_save or math.inf
        while payload_bytes / size_bytes > most_parts and size_bytes < _LARGEST_DEFAULT_BYTES:
            size_bytes *= 2
        most_mib = max(STREAM_BYTES // config.concurrency // MIB, choices[0])
        return min(size_bytes, most_mib * MIB) if config.stream else size_bytes
    least, most, multiple = kind.part_limits
    if not least <= given <= most or given % multiple:
        rule = f", in multiples of {exact_size(multiple)}" if multiple > 1 else ""
        raise UsageError(
            f"--part-size {exact_size(given)}: {config.backend} takes {exact_size(least)} to "
            f"{exact_size(most)}{rule}"
        )
    return given
