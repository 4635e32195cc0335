"""The settings that a diagnosis may change, and their neighbours. None of them costs durability."""

from dataclasses import replace

from ckptbench.analysis.schema import Tunables
from ckptbench.commands.diagnose.offers import engine_options, setup_of
from ckptbench.jobs.advice import offers_for
from ckptbench.planning.adapting import MOST_CONNECTIONS
from ckptbench.planning.config import Config
from ckptbench.probe.stacks.advice import TUNING, lines_of
from ckptbench.specs.stores import GBPS_PER_CONNECTION, client_for, clients_of, has_choice_of_client
from ckptbench.units import MIB

_LEAST_PART_BYTES, _MOST_PART_BYTES = MIB, 128 * MIB


def tunables_of(config: Config) -> Tunables:
    """List the settings that reach this case's I/O, in the order of the search."""
    engine, on_folder = config.engine_spec, config.store_kind.is_file_system
    fields = list(engine_options(config))
    if engine.is_ceiling or config.strategy_spec.stages or not (on_folder or engine.owns_io):
        if has_choice_of_client(config.store_kind):
            fields.append("client")
        fields += ["concurrency", "part_size_bytes"]
    return {field: getattr(config, field) for field in fields}


def neighbours(field: str, settings: Tunables, config: Config) -> list[Tunables]:
    """List the settings that are one step away in one field."""
    now = settings[field]
    values: list[str | int | bool]
    if field == "client":
        clients = clients_of(config.store_kind)
        values = [each.name for each in clients if each.is_installed and not each.is_for_frameworks]
    elif field == "concurrency":
        values = [
            count for count in (2 * int(now), int(now) // 2) if 1 <= count <= MOST_CONNECTIONS
        ]
    elif field == "part_size_bytes":
        values = [valid_part_bytes(size, config) for size in (int(now) // 2, 2 * int(now))]
    else:
        values = engine_options(config)[field]
    return [settings | {field: value} for value in dict.fromkeys(values) if value != now]


def valid_part_bytes(size_bytes: float, config: Config) -> int:
    """Round a part size down to whole MiB, within the limits of the search and of the store."""
    least_bytes = max(config.store_kind.part_limits.least_bytes, _LEAST_PART_BYTES)
    return max(min(int(size_bytes), _MOST_PART_BYTES) // MIB * MIB, least_bytes)


def spread_over(connections: int, start: Tunables, config: Config, rank_bytes: float) -> Tunables:
    """Change the start so that so many connections get a part each."""
    part_bytes = valid_part_bytes(rank_bytes / connections, config)
    return {
        "concurrency": max(connections, int(start["concurrency"])),
        "part_size_bytes": min(part_bytes, int(start["part_size_bytes"])),
    }


def in_framework(settings: Tunables, start: Tunables, config: Config) -> list[str]:
    """Spell the settings that differ from the start as the user's libraries take them."""
    changed = {field for field, value in settings.items() if value != start[field]}
    own = {field: settings[field] for field in changed & engine_options(config).keys()}
    tuned, setup = replace(config, **settings), setup_of(config, None, 0)  # type: ignore[arg-type]
    setup = setup._replace(traits=setup.traits | {TUNING})
    offers = [each for each in offers_for(setup) if each.settings.items() <= own.items()]
    lines = lines_of(block for offer in offers for block in offer.code(tuned, setup))
    client = client_for(config.store_kind, str(settings.get("client")))
    if client.spelling and changed & {"client", "concurrency", "part_size_bytes"}:
        count, part = int(settings["concurrency"]), settings["part_size_bytes"]
        gbps = count * GBPS_PER_CONNECTION
        lines.append(client.spelling.format(concurrency=count, part=part, gbps=gbps))
    return lines
