"""Numbers and settings as a page shows them."""

from ckptbench.analysis.comparison.identity import Difference, Setting
from ckptbench.analysis.figures.metrics import METRICS
from ckptbench.options.option import option_name
from ckptbench.units import format_duration, format_rate, format_size

NONE = "-"


def duration(seconds: float | None) -> str:
    return NONE if seconds is None else format_duration(seconds)


def rate(mb_s: float | None) -> str:
    return NONE if mb_s is None else format_rate(mb_s)


def measure(metric: str, value: float | None) -> str:
    if value is None:
        return NONE
    unit = METRICS[metric].unit
    if unit == "mb_s":
        return f"{format_rate(value)} MB/s"
    if unit in ("share", "count"):
        return percent(value) if unit == "share" else f"{round(value, 1):g}"
    return format_size(value) if unit == "bytes" else format_duration(value)


def percent(share: float | None, sign: str = "") -> str:
    if share is None:
        return NONE
    return f"{share:{sign}z.1%}" if abs(share) < 0.995 else f"{share:{sign},.0%}"


def times(factor: float) -> str:
    if factor >= 100:
        return f"{factor:,.0f}×"
    return f"{factor:#.3g}×" if factor >= 1 else f"{factor:#.2g}×"


def setting(name: str, value: Setting) -> str:
    if value is None or value == "":
        return NONE
    if isinstance(value, bool):
        return "on" if value else "off"
    if isinstance(value, str):
        return value
    if name.endswith("_bytes"):
        return format_size(value)
    return format_duration(value) if name.endswith("_s") else f"{value:g}"


def setting_name(name: str) -> str:
    return name if name.startswith("label ") else option_name(name)


def difference(change: Difference) -> str:
    before, after = (setting(change.setting, value) for value in (change.before, change.after))
    if before == after:
        before, after = str(change.before), str(change.after)
    return f"{setting_name(change.setting)} was {before}, now {after}"
