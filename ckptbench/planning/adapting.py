"""The concurrency and the part sizes among which the warm-up of `native` chooses, on a bucket."""

import math
from collections.abc import Collection
from dataclasses import replace

from ckptbench.planning.config import Config
from ckptbench.units import GIB, MIB
from ckptbench.workloads.shards import Work

FEWEST_CONNECTIONS, MOST_CONNECTIONS = 4, 256
MOST_TRIALS, MOST_TRIAL_BYTES = 16, GIB
"""The bytes are those of one rank."""
_MOST_BYTES_IN_FLIGHT = 2 * GIB
_LEAST_READ_BYTES, _LEAST_WRITE_BYTES = MIB, 4 * MIB
"""The parts of an upload must also be joined, which no trial times."""


def adapts(config: Config, chosen: Collection[str]) -> bool:
    """`chosen` are the settings that the user gave."""
    is_left_open = not {"concurrency", "part_size_bytes"} & set(chosen)
    is_the_ceiling = config.engine_spec.is_ceiling and config.client_spec.is_for_the_ceiling
    has_own_limits = config.stream or config.strategy_spec.stages or config.sandbox
    return is_left_open and is_the_ceiling and config.warmup > 0 and not has_own_limits


def part_bytes_for(config: Config, rank_bytes: int, connections: int, phase: str) -> int:
    """Shrink the usual part until it gives each connection the same number of parts."""
    usual_bytes = min(config.part_size_bytes, _MOST_BYTES_IN_FLIGHT // connections)
    waves = math.ceil(rank_bytes / connections / usual_bytes) or 1
    size_bytes = math.ceil(rank_bytes / connections / waves / MIB) * MIB
    kind = config.store_kind
    least_bytes = max(kind.part_limits.least_bytes, _LEAST_WRITE_BYTES)
    if kind.most_parts_in_a_save:
        limit_mib = math.ceil(rank_bytes * config.ranks / kind.most_parts_in_a_save / MIB)
        least_bytes = max(least_bytes, min(limit_mib * MIB, config.part_size_bytes))
    return max(size_bytes, least_bytes if phase == "save" else _LEAST_READ_BYTES)


def most_bytes_in_flight(config: Config) -> int:
    return max(_MOST_BYTES_IN_FLIGHT, config.concurrency * config.part_size_bytes)


def at_its_largest(config: Config) -> Config:
    """Give the settings that need the most memory, of all that may be chosen."""
    if not config.adapts:
        return config
    part_bytes = most_bytes_in_flight(config) // MOST_CONNECTIONS
    return replace(config, concurrency=MOST_CONNECTIONS, part_size_bytes=part_bytes)


def search_bytes(config: Config, work: Work) -> int:
    """Bound what the search writes, reads and deletes."""
    return config.adapts * MOST_TRIALS * min(work.payload_bytes(), config.ranks * MOST_TRIAL_BYTES)
