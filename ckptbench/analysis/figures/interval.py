"""How often a job should save."""

import math


def best_interval_s(cost_s: float, between_failures_s: float) -> float:
    """Young's rule balances the time lost to saves against the work that a failure undoes."""
    return math.sqrt(2 * cost_s * between_failures_s)
