"""Check the tables of a workload file."""

from collections.abc import Mapping
from typing import Any

from ckptbench.errors import UsageError, unknown_name
from ckptbench.planning.option import whole


def known_keys(table: object, valid: tuple[str, ...]) -> dict[str, Any]:
    """A table with its keys in lower case, all of them valid."""
    if not isinstance(table, Mapping):
        raise UsageError(f"expected a table with the keys {', '.join(valid)}")
    lowered = {key.strip().lower().replace("-", "_"): value for key, value in table.items()}
    if len(lowered) < len(table):
        raise UsageError("a key is set twice")
    for key in lowered:
        if key not in valid:
            raise unknown_name("key", key, valid)
    return lowered


def whole_numbers(
    table: object, required: tuple[str, ...], optional: tuple[str, ...] = ()
) -> dict[str, int]:
    values = known_keys(table, required + optional)
    if missing := [key for key in required if key not in values]:
        raise UsageError(f"it lacks {', '.join(missing)}")
    for key, value in values.items():
        try:
            values[key] = whole(1 if key in required else 0, 10**8).parse(str(value))
        except UsageError as error:
            raise UsageError(f"{key}: {error}") from None
    return values
