"""How an option is declared, once, for the command line, config files and the Python API."""

import functools
import math
import re
import typing
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from ckptbench.errors import UsageError, unknown_name
from ckptbench.redaction import redact
from ckptbench.units import parse_duration, parse_share, parse_size

_TRUTH = {"true": True, "yes": True, "on": True, "1": True}
_TRUTH |= {"false": False, "no": False, "off": False, "0": False}


@dataclass(frozen=True)
class Kind:
    """A kind of value: how `--help` shows it, and how its text is read."""

    metavar: str
    parse: Callable[[str], Any]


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


def choice(*names: str) -> Kind:
    def parse(text: str) -> str:
        name = text.strip().lower().replace("_", "-")
        if name not in names:
            raise unknown_name("value", text, names)
        return name

    return Kind("NAME", parse)


def whole(least: int, most: int) -> Kind:
    def parse(text: str) -> int:
        try:
            number = int(text)
        except ValueError:
            raise UsageError(f"'{text}' is not a whole number") from None
        if not least <= number <= most:
            raise UsageError(f"{number} is not between {least} and {most:,}")
        return number

    return Kind("N", parse)


def _number(text: str) -> float:
    try:
        number = float(text)
    except ValueError:
        number = math.nan
    if not math.isfinite(number):
        raise UsageError(f"'{text}' is not a number")
    return number


def positive(kind: Kind) -> Kind:
    def parse(text: str) -> Any:
        value = kind.parse(text)
        if value <= 0:
            raise UsageError(f"'{text}' must be more than zero")
        return value

    return Kind(kind.metavar, parse)


def _truth(text: str) -> bool:
    if text.strip().lower() not in _TRUTH:
        raise UsageError(f"'{text}' is neither true nor false")
    return _TRUTH[text.strip().lower()]


def text(metavar: str) -> Kind:
    def parse(value: str) -> str:
        if not value.strip():
            raise UsageError("the value is empty")
        return value.strip()

    return Kind(metavar, parse)


def _pair(value: str) -> tuple[str, str]:
    key, equals, rest = value.partition("=")
    if not equals or not key.strip():
        raise UsageError("write it as KEY=VALUE")
    return key.strip(), rest


FLAG = Kind("", _truth)
NUMBER = Kind("X", _number)
SIZE = positive(Kind("SIZE", parse_size))
DURATION = Kind("TIME", parse_duration)
SHARE = Kind("SHARE", parse_share)
PAIR = Kind("K=V", _pair)


def option_name(field: str) -> str:
    return field.removesuffix("_bytes").removesuffix("_s").replace("_", "-")


@functools.cache
def options_of(holder: type) -> dict[str, Option]:
    """The settable fields of a struct."""
    hints = typing.get_type_hints(holder, include_extras=True)
    return {
        field: note
        for field, hint in hints.items()
        for note in getattr(hint, "__metadata__", ())
        if isinstance(note, Option)
    }


def parse_options(raw: Mapping[str, object], table: Mapping[str, Option]) -> dict[str, Any]:
    """Values by field. An option that sweeps or repeats gives a tuple; `None` means not given."""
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
    if len(texts) != 1:
        raise UsageError("takes one value, not a list")
    return option.kind.parse(texts[0])
