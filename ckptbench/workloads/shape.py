"""The settings that size a workload and divide it among the ranks."""

from msgspec import Struct

DIVIDING_FIELDS = ("layout", "tp", "pp", "ep", "replicas")
MODEL_FIELDS = (*DIVIDING_FIELDS, "optimizer", "dtype", "scale", "world_size")
SHAPING_FIELDS = ("size_per_rank_bytes", *MODEL_FIELDS)


class Shape(Struct, frozen=True, kw_only=True):
    """Each field is the option of that name. `None` leaves it to the workload."""

    ranks: int = 2
    size_per_rank_bytes: int | None = None
    layout: str | None = None
    tp: int | None = None
    pp: int | None = None
    ep: int | None = None
    replicas: int | None = None
    optimizer: str | None = None
    dtype: str | None = None
    scale: float | None = None
    world_size: int | None = None
