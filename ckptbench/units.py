"""Sizes, durations and shares as people type and read them."""

import re
from collections.abc import Sequence
from fractions import Fraction

from ckptbench.errors import UsageError

KIB, MIB, GIB = 2**10, 2**20, 2**30
MB = 10**6

_QUANTITY = re.compile(r"(\d{1,24}(?:\.\d{0,24})?|\.\d{1,24})(e[+-]?\d{1,2})?\s*([a-zµμ%]*)")
_SIZE_UNITS = {"": 1, "b": 1, "byte": 1, "bytes": 1} | {
    prefix + suffix: base**power
    for power, prefix in enumerate("kmgtp", start=1)
    for suffix, base in (("b", 1000), ("ib", 1024), ("i", 1024), ("", 1024))
}
_TIME_UNITS = {
    name: Fraction(seconds)
    for names, seconds in (
        (("us", "µs", "μs"), "1e-6"),
        (("ms",), "1e-3"),
        (("", "s", "sec", "secs", "second", "seconds"), "1"),
        (("m", "min", "mins", "minute", "minutes"), "60"),
        (("h", "hr", "hour", "hours"), "3600"),
        (("d", "day", "days"), "86400"),
    )
    for name in names
}


def _split(text: str) -> tuple[Fraction, str | None]:
    match = _QUANTITY.fullmatch(text.strip().lower().replace("_", ""))
    if match is None:
        return Fraction(0), None
    return Fraction(match[1] + (match[2] or "")), match[3]


def parse_size(text: str) -> int:
    """Read a size as bytes. `GB` is 10^9; `GiB` and a bare `G` are 2^30."""
    number, unit = _split(text)
    if unit not in _SIZE_UNITS:
        raise UsageError(f"'{text}' is not a size; write it like 4KiB, 64MiB or 1.5GB")
    return round(number * _SIZE_UNITS[unit])


def parse_duration(text: str) -> float:
    """Read a duration as seconds. A bare number is seconds, and `m` is minutes."""
    number, unit = _split(text)
    if unit not in _TIME_UNITS:
        raise UsageError(f"'{text}' is not a duration; write it like 500ms, 30s, 5min or 2h")
    return float(number * _TIME_UNITS[unit])


def parse_rate(text: str) -> float:
    """Read a rate as bytes a second. A bare number is MB/s."""
    number, unit = _split(re.sub(r"/s(ec)?\s*$", "", text, flags=re.I))
    if re.search(r"[KMGT]b/s", text):
        raise UsageError(f"'{text}' reads as bits a second; give bytes, like 125MB/s")
    if unit not in _SIZE_UNITS:
        raise UsageError(f"'{text}' is not a rate; write it like 500MB/s or 2GiB/s")
    return float(number * (_SIZE_UNITS[unit] if unit else MB))


def parse_share(text: str) -> float:
    """Read `25%` or `0.25`. A bare number above 1 could mean either, and is refused."""
    number, unit = _split(text)
    if unit == "%":
        return float(number / 100)
    if unit != "" or number > 1:
        raise UsageError(f"'{text}' is not a share; write it like 25% or 0.25")
    return float(number)


def format_size(size_bytes: float) -> str:
    value, unit = float(size_bytes), "B"
    for larger in ("KiB", "MiB", "GiB", "TiB", "PiB"):
        if value < 1024:
            break
        value, unit = value / 1024, larger
    return f"{value:.0f} {unit}" if value >= 100 else f"{value:.3g} {unit}"


def exact_size(size_bytes: int) -> str:
    """Write a size in the shortest spelling that parses back to the same number."""
    units = ("TiB", "GiB", "MiB", "KiB", "TB", "GB", "MB", "kB", "B")
    factors = {unit: _SIZE_UNITS[unit.lower()] for unit in units}
    spellings = (
        f"{size_bytes // factor}{unit}"
        for unit, factor in factors.items()
        if size_bytes % factor == 0
    )
    return min(spellings, key=len)


def format_duration(seconds: float) -> str:
    if seconds < 0:
        return f"-{format_duration(-seconds)}"
    for unit, factor, start in (("h", 3600, 7200), ("min", 60, 300), ("s", 1, 0.9995)):
        if seconds >= start:
            value = seconds / factor
            return f"{value:.0f} {unit}" if value >= 100 else f"{value:.3g} {unit}"
    return f"{seconds * 1000:.3g} ms" if seconds >= 1e-4 else f"{seconds * 1000:.3f} ms"


def format_rate(mb_s: float) -> str:
    return f"{mb_s:,.0f}" if mb_s >= 100 else f"{mb_s:.3g}"


def format_speed(bytes_per_s: float) -> str:
    unit, factor = ("GB/s", 1e9) if bytes_per_s >= 1e9 else ("MB/s", MB)
    return f"{format_rate(bytes_per_s / factor)} {unit}"


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}" + ("" if number == 1 else "s")


def listed(names: Sequence[object], most: int = 6, separator: str = ", ") -> str:
    more = f" and {len(names) - most:,} more" if len(names) > most else ""
    return separator.join(map(str, names[:most])) + more
