"""The blocks that a page is made of. All their text is plain, and never markup."""

import re
from collections.abc import Sequence
from typing import Literal, NamedTuple

Tone = Literal["", "quiet", "good", "bad", "wary"]

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff\ufffe\uffff]")


class Heading(NamedTuple):
    text: str
    tone: Tone = ""


class Line(NamedTuple):
    text: str
    tone: Tone = ""


class ShellLine(NamedTuple):
    """A command to copy, which is never wrapped."""

    text: str
    tone: Tone = ""


class Table(NamedTuple):
    headers: Sequence[str]
    rows: Sequence[Sequence[str | Line]]
    left: int = 1
    """This many columns hold words, and may wrap. The others hold figures."""


Block = Heading | Line | ShellLine | Table


def printable(text: str) -> str:
    """Spell out the characters that would steer a terminal, or that XML forbids."""
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], text)
