"""Size a trial: short enough for the time limit, and large enough to be fair to its settings.

Smaller data has fewer parts. With too few, a setting that wins at full size would lose.
"""

import math
from collections.abc import Iterable

from ckptbench.analysis.schema import Tunables
from ckptbench.commands.diagnose.curve import Curve
from ckptbench.commands.diagnose.lab import Lab
from ckptbench.commands.diagnose.settings import valid_part_bytes


class Sizing:
    """Chooses payloads from the curve and from the rate that a trial is expected to have."""

    def __init__(self, lab: Lab, curve: Curve) -> None:
        self._lab, self._curve = lab, curve

    def fair_bytes(self, settings: Tunables) -> int:
        """Size a payload with one request for each connection that adds to the rate."""
        curve, experiments = self._curve, self._lab.experiments
        each_bytes = (
            curve.fewest_needed(curve.in_flight(settings)) * curve.traffic(settings).request_bytes
        )
        return min(each_bytes * experiments.ranks, experiments.full_bytes)

    def is_affordable(self, settings: Tunables, expected_rate: float) -> bool:
        """Tell whether a fair payload for these settings fits the time and size of one trial."""
        return self.fair_bytes(settings) <= min(
            expected_rate * self._lab.longest_s, self._lab.most_bytes
        )

    def scaled_down(self, settings: Tunables, expected_rate: float) -> Tunables:
        """Halve the part size until a fair trial is affordable, with as many requests in flight."""
        config, in_flight = self._lab.experiments.start.config, self._curve.in_flight(settings)
        while "part_size_bytes" in settings and not self.is_affordable(settings, expected_rate):
            half_bytes = valid_part_bytes(int(settings["part_size_bytes"]) // 2, config)
            smaller = settings | {"concurrency": in_flight, "part_size_bytes": half_bytes}
            if self.fair_bytes(smaller) >= self.fair_bytes(settings):
                break
            settings = smaller
        return settings

    def scaled_up(self, settings: Tunables, start: Tunables, given: Tunables) -> Tunables:
        """Put the user's `given` values back where the settings still have those of `start`.

        `start` is what `scaled_down` made of `given`. If undoing that would change the number of
        requests in flight, the settings stay as they are.
        """
        undone = {
            field: given[field] if value == start[field] else value
            for field, value in settings.items()
        }
        is_alike = self._curve.in_flight(undone) == self._curve.in_flight(settings)
        return undone if is_alike else settings

    def bytes_for(self, contenders: Iterable[Tunables], expected_rate: float) -> float:
        """Size one payload for all contenders: a multiple of the largest fair one, or the whole."""
        lab, wave_bytes = self._lab, max(1, *map(self.fair_bytes, contenders))
        full_bytes = lab.experiments.full_bytes
        if full_bytes <= min(2 * expected_rate * lab.phase_s, lab.most_bytes):
            return full_bytes
        waves = max(
            math.floor(min(1.3 * expected_rate * lab.phase_s, lab.most_bytes) / wave_bytes), 1
        )
        return min(waves * wave_bytes, full_bytes, lab.most_bytes)
