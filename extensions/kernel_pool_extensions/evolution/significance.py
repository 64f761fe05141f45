"""Whether a gain is more than noise."""

import math
import statistics
from collections.abc import Sequence


def chance(gains: Sequence[float]) -> float:
    """That of a mean so far above 0 if there were no gain, by Student's paired, one-sided test."""
    mean, spread = statistics.fmean(gains), statistics.stdev(gains)
    if not spread:
        return float(mean <= 0)
    freedom = len(gains) - 1
    angle = math.atan(mean / spread * math.sqrt(len(gains) / freedom))
    # The finite series for a whole number of degrees of freedom.
    is_odd = freedom % 2
    total, term = 0.0, math.cos(angle) if is_odd else 1.0
    for power in range(is_odd, freedom - 1, 2):
        total += term
        term *= math.cos(angle) ** 2 * (power + 1) / (power + 2)
    within = total * math.sin(angle)
    return (1 - ((angle + within) * 2 / math.pi if is_odd else within)) / 2
