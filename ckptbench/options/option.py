"""How an option is declared, once, for the command line, config files and the Python API."""

import functools
import re
import typing
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from ckptbench.errors import UsageError, unknown_name
from ckptbench.options.values import FLAG, SIZE, Kind
from ckptbench.redaction import redact

Effect = Literal["defines", "tunes", "samples", "none"]


@dataclass(frozen=True)
class Option:
    """Annotates a field that users can set. The flag is the field's name, less its unit."""

    kind: Kind
    help: str
    sweep: bool = False
    repeat: bool = False
    short: str | None = None
    negatable: bool = False
    group: str | None = None
    effect: Effect = "tunes"
    """Two cases compare only if they agree in each option that `defines` the work. A difference in
    one that `tunes` it is shown, and rules out a winner for any other setting. One that only sets
    which `samples` are kept is shown too. One with `none`, such as an address, is passed over."""
    of_reader: bool = False
    """Whether `restore` takes it from the command, and not from the checkpoint."""


def option_name(field: str) -> str:
    return field.removesuffix("_bytes").removesuffix("_s").replace("_", "-")


@functools.cache
def options_of(holder: type) -> dict[str, Option]:
    """Find the fields of a struct that users can set."""
    hints = typing.get_type_hints(holder, include_extras=True)
    return {
        field: note
        for field, hint in hints.items()
        for note in getattr(hint, "__metadata__", ())
        if isinstance(note, Option)
    }


def parse_options(raw: Mapping[str, object], table: Mapping[str, Option]) -> dict[str, Any]:
    """Read values by field. One that sweeps or repeats is a tuple; `None` means not given."""
    fields = {option_name(field): field for field in table}
    values: dict[str, Any] = {}
    for key, value in raw.items():
        if value is None:
            continue
        name = option_name(key.strip().lower())
        negated = name not in fields and name.removeprefix("no-") in fields
        field = fields.get(name.removeprefix("no-") if negated else name)
        if field is None or (negated and table[field].kind is not FLAG):
            raise unknown_name("option", key, fields)
        if field in values:
            raise UsageError(f"--{option_name(field)} is set twice")
        try:
            parsed = _parse_value(table[field], value)
        except UsageError as error:
            raise UsageError(redact(f"--{name}: {error}")) from None
        values[field] = not parsed if negated else parsed
    return values


def _parse_value(option: Option, value: object) -> Any:
    if isinstance(value, Mapping) and option.repeat:
        value = [f"{key}={item}" for key, item in value.items()]
    items = list(value) if isinstance(value, list | tuple) else [value]
    if any(isinstance(item, Mapping | list | tuple) for item in items):
        raise UsageError("expected a plain value or a list of them")
    texts = [str(item) for item in items]
    if option.repeat:
        return tuple(option.kind.parse(item) for item in texts)
    if option.sweep:
        if isinstance(value, str):
            if option.kind is SIZE and re.match(r"\s*\d{1,3},\d", value):
                raise UsageError(f"'{value}': write a fraction with a point, or each size's unit")
            texts = [item for item in value.split(",") if item.strip()]
        if not texts:
            raise UsageError("the list is empty")
        return tuple(dict.fromkeys(option.kind.parse(item) for item in texts))
    if len(texts) != 1 and not option.kind.is_list:
        raise UsageError("takes one value, not a list")
    return option.kind.parse(",".join(texts))
