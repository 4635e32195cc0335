"""Read a table of a workload file into the struct that declares its keys."""

from typing import Annotated, TypeVar

import msgspec
from msgspec import Meta, Struct

from ckptbench.errors import UsageError, unknown_name

S = TypeVar("S", bound=Struct)
Positive = Annotated[int, Meta(ge=1, le=10**8)]


def read_table(table: object, kind: type[S]) -> S:
    """Convert a table to `kind`. Keys take any letter case, and a number may stand in quotes."""
    if isinstance(table, dict):
        lowered = {key.strip().lower().replace("-", "_"): value for key, value in table.items()}
        if len(lowered) < len(table):
            raise UsageError("a key is set twice")
        for key in lowered.keys() - kind.__struct_fields__:
            raise unknown_name("key", key, kind.__struct_fields__)
        table = lowered
    try:
        return msgspec.convert(table, kind, strict=False)
    except msgspec.ValidationError as error:
        raise UsageError(str(error).replace("`$.", "`")) from None
