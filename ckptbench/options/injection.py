"""`--inject`: make one rank's I/O slow, or fail it."""

from msgspec import Struct

from ckptbench.errors import UsageError, unknown_name
from ckptbench.options.values import Kind, whole
from ckptbench.units import parse_rate

_KEYS = {"slow": ("rank", "rate", "step"), "error": ("rank", "step")}
_EXAMPLES = "write it like slow:rank=1,rate=20MB/s or error:rank=1,step=2"


class Injection(Struct, frozen=True):
    kind: str
    """`slow` from its step on, `error` in its step, or a drill's `pause` in mid-save."""
    rank: int
    step: int = 1
    bytes_per_s: float | None = None

    def __str__(self) -> str:
        rate = f",rate={self.bytes_per_s / 1e6:g}MB/s" if self.bytes_per_s else ""
        return f"{self.kind}:rank={self.rank}{rate},step={self.step}"


def _parse(text: str) -> Injection:
    kind, _, rest = text.strip().lower().partition(":")
    if kind not in _KEYS:
        raise UsageError(f"{unknown_name('fault', kind, _KEYS)} ({_EXAMPLES})")
    pairs = (pair.partition("=") for pair in rest.split(",") if pair.strip())
    values = {key.strip(): value for key, _, value in pairs}
    for key in values:
        if key not in _KEYS[kind]:
            raise unknown_name("key", key, _KEYS[kind])
    rate = parse_rate(values["rate"]) if "rate" in values else None
    if "rank" not in values or (kind == "slow" and not rate):
        raise UsageError(f"'{text}' lacks a rank, or a rate above zero; {_EXAMPLES}")
    number = whole(0, 10**9).parse
    return Injection(kind, number(values["rank"]), number(values.get("step", "1")), rate)


INJECTION = Kind("FAULT", _parse)
