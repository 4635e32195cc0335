"""The kinds of value that an option takes, and how the text of each is read."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ckptbench.errors import UsageError, unknown_name
from ckptbench.units import parse_duration, parse_share, parse_size

_TRUTH = {"true": True, "yes": True, "on": True, "1": True}
_TRUTH |= {"false": False, "no": False, "off": False, "0": False}


@dataclass(frozen=True)
class Kind:
    """A kind of value: how `--help` shows it, and how its text is read."""

    metavar: str
    parse: Callable[[str], Any]
    is_list: bool = False
    """Its one value is a comma list, which a config file may give as a list."""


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


def _phases(typed: str) -> str:
    names = {choice("save", "load").parse(name) for name in typed.split(",")}
    if "save" not in names:
        raise UsageError("to load alone, run `ckptbench restore LOCATION --all-steps`")
    return ",".join(sorted(names, reverse=True))


PHASES = Kind("LIST", _phases, is_list=True)
FLAG = Kind("", _truth)
NUMBER = Kind("X", _number)
SIZE = positive(Kind("SIZE", parse_size))
DURATION = Kind("TIME", parse_duration)
SHARE = Kind("SHARE", parse_share)
PAIR = Kind("K=V", _pair)
