"""Bounds on a store's total rate for a job of another size than was measured."""

from collections.abc import Mapping

# Two runs differ by this much by chance. A slope between them must allow for it.
_NOISE = 1.10


def rate_bounds(rates: Mapping[int, float], ranks: int) -> tuple[float, float]:
    """Bound the rate of `ranks` from measured `rates` by ranks: no host adds more than the last."""
    if ranks in rates:
        return rates[ranks], rates[ranks]
    below = sorted(size for size in rates if size < ranks)
    above = sorted(size for size in rates if size > ranks)
    if not below:
        return rates[above[0]] * ranks / above[0], rates[above[0]]
    last, rate = below[-1], rates[below[-1]]
    slopes = [(rate * _NOISE - rates[size]) / (last - size) for size in below[:-1]]
    grown = rate + max(min([rate / last, *slopes]), 0) * (ranks - last)
    if not above:
        return rate, grown
    following = rates[above[0]]
    chord = rate + (following - rate) * (ranks - last) / (above[0] - last)
    return min(chord, following), max(chord, min(grown, max(rate, following)))
