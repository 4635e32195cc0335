"""What the leader asks of each host about a target, and what each answers."""

from msgspec import Struct

from ckptbench.planning.config import Config
from ckptbench.planning.targets import Target


class Probe(Struct):
    config: Config
    folder: Target
    key: str
    """A file that the leader sees in the folder."""
    exchange: str | None
    """If set, each host writes this to a file, which the next one reads."""
    hosts: list[int]


class Sight(Struct):
    host: int
    name: str
    problem: str | None
