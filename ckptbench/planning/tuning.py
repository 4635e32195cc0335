"""Check a part size against its store, or pick one that keeps every connection busy."""

from ckptbench.errors import UsageError
from ckptbench.planning.config import Config
from ckptbench.units import MIB, exact_size


def part_size_bytes(config: Config, rank_payload_bytes: int) -> int:
    given, kind = config.part_size_bytes, config.store_kind
    if not given:
        choices = kind.default_parts_mib
        share_mib = rank_payload_bytes // kind.default_concurrency // MIB
        return max((mib for mib in choices if mib <= share_mib), default=choices[0]) * MIB
    least, most, multiple = kind.part_limits
    if not least <= given <= most or given % multiple:
        rule = f", in multiples of {exact_size(multiple)}" if multiple > 1 else ""
        raise UsageError(
            f"--part-size {exact_size(given)}: {config.backend} takes {exact_size(least)} to "
            f"{exact_size(most)}{rule}"
        )
    return given
