"""Finds the class of growth that fits some times, or says that they cannot tell."""

import math
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass

_CURVES: dict[str, Callable[[float], float]] = {
    "O(log n)": math.log,
    "O(n)": lambda n: n,
    "O(n log n)": lambda n: n * math.log(n),
    "O(n^2)": lambda n: n**2,
    "O(n^3)": lambda n: n**3,
}
_FLAT = 1.3  # a time that grows by less is taken for constant
_WORST = 0.2  # the typical relative error past which a class does not fit
_NOISE = 0.04
_TOO_CLOSE = "the sizes do not tell the classes apart; spread them over a wider range"


@dataclass(frozen=True)
class Fit:
    complexity: str | None
    exponent: float | None = None
    alternatives: tuple[str, ...] = ()
    doubt: str = ""
    """Why there is no class, with the remedy."""


def fit(sizes: Sequence[int], times: Sequence[float]) -> Fit:
    """The sizes rise. Of the classes that fit about equally well, it takes the best."""
    times = [max(time, 1e-12) for time in times]
    logs = [math.log(time) for time in times]
    if len(sizes) < 2:
        return Fit(None, doubt="fewer than three sizes were timed")
    if sizes[-1] / sizes[0] < 1 + 1e-9:  # their logarithms may be the same float
        return Fit(None, doubt=_TOO_CLOSE)
    exponent = round(statistics.linear_regression([*map(math.log, sizes)], logs).slope, 2) + 0.0
    if len(sizes) < 3:
        return Fit(None, exponent, doubt="fewer than three sizes were timed")
    predicted = {"O(1)": [statistics.geometric_mean(times)] * len(times)}
    for name, curve in _CURVES.items():
        predicted[name] = _with_overhead([*map(curve, sizes)], times)
    slope, start = statistics.linear_regression(sizes, logs)
    if slope > 0.05:  # below a base of 1.05, it is a polynomial seen over too short a range
        predicted["exponential"] = [math.exp(start + slope * size) for size in sizes]
    errors = {
        name: _error(values, times)
        for name, values in predicted.items()
        if name == "O(1)" or (min(values) > 0 and values[-1] > _FLAT * values[0])
    }
    ranked = sorted(errors, key=errors.__getitem__)
    least = errors[ranked[0]]
    close = [name for name in ranked if errors[name] <= 1.5 * least + _NOISE]
    # Caches bend every curve, and the more so the further the times range.
    fits = least <= max(_WORST, 0.15 * statistics.pstdev(logs))
    if not fits:
        doubt = "the times fit no class; use larger sizes, or a quieter machine"
    elif len(close) > 2 or (sizes[-1] < 4 * sizes[0] and ranked[0] != "exponential"):
        doubt = _TOO_CLOSE
    else:
        return Fit(ranked[0], exponent, tuple(close[1:]))
    return Fit(None, exponent, tuple(close) if fits else (), doubt)


def _with_overhead(curve: Sequence[float], times: Sequence[float]) -> list[float]:
    """The best `a + b * curve` by relative error, where a call's overhead `a` is not negative."""
    weights = [time**-2 for time in times]
    x, y = statistics.fmean(curve, weights), statistics.fmean(times, weights)
    rows = list(zip(weights, curve, times, strict=True))
    spread = sum(w * (c - x) ** 2 for w, c, _ in rows)
    factor = sum(w * (c - x) * (t - y) for w, c, t in rows) / spread if spread else 0.0
    overhead = y - factor * x
    if overhead < 0:
        factor = sum(w * c * t for w, c, t in rows) / sum(w * c * c for w, c, _ in rows)
        overhead = 0
    return [overhead + factor * value for value in curve]


def _error(predicted: Sequence[float], times: Sequence[float]) -> float:
    pairs = zip(predicted, times, strict=True)
    return math.sqrt(statistics.fmean(math.log(value / time) ** 2 for value, time in pairs))
