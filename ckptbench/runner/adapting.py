"""Have the ranks find a case's concurrency and part sizes, before anything is measured."""

from dataclasses import replace

import msgspec

from ckptbench import host
from ckptbench.launch.assignment import Assignment, Choice, SearchOrder
from ckptbench.launch.fleet import Fleet
from ckptbench.planning import adapting
from ckptbench.planning.config import Config
from ckptbench.runner.preflight import most_open_files
from ckptbench.runner.ranks import modules_to_preload

_ENTRY = "ckptbench.rank.adapting:main"


def search(assignment: Assignment, fleet: Fleet) -> Choice:
    config, choices = assignment.config, []
    order = SearchOrder(assignment.rewritten(fleet.secrets.conceal), _most_connections(config))
    fleet.run(
        _ENTRY,
        msgspec.json.encode(order),
        ranks=config.ranks,
        preload=modules_to_preload(_ENTRY, config),
        hang_timeout_s=config.hang_timeout_s,
        on_report=lambda body: choices.append(msgspec.json.decode(body, type=Choice)),
    )
    return choices[0]


def with_choice(config: Config, choice: Choice) -> Config:
    return replace(config, **msgspec.structs.asdict(choice))


def _most_connections(config: Config) -> int:
    """Saves and loads may each have that many, within this host's limit of open files."""
    count, limit = adapting.MOST_CONNECTIONS, host.open_file_limit()
    while count > config.concurrency:
        if most_open_files(replace(config, concurrency=2 * count)) <= limit:
            break
        count //= 2
    return count
