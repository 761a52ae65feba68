"""Decide whether a setting keeps the loss, and whether its gain is more than noise. Pure."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import fmean, stdev

# Student's t at 99%, by the number of pairs. It is strict because each pair is another look.
_T = dict(enumerate((6.96, 4.54, 3.75, 3.36, 3.14, 3.0, 2.9, 2.82, 2.76, 2.72, 2.68, 2.65), 3))
_LEAST_GAIN, _PLAINLY_SLOWER = 1.03, 0.7
_ROUNDING, _ROUNDING_IN_16_BITS = 2e-3, 3e-2


@dataclass(frozen=True)
class Gain:
    ratio: float  # the geometric mean of the pairs'
    is_real: bool


def race(old: Callable[[], float], new: Callable[[], float]) -> Gain:
    """Time both in pairs, until the new one is clearly faster or is unlikely to prove so."""
    logs: list[float] = []
    while True:
        # Each pair begins with the side that ended the last, which cancels a drift.
        first, second = (new, old) if len(logs) % 2 else (old, new)
        seconds = {first: first(), second: second()}
        logs.append(math.log(seconds[old] / seconds[new]))
        pairs, mean = len(logs), fmean(logs)
        gain = math.exp(mean)
        if gain < _PLAINLY_SLOWER:
            return Gain(gain, False)
        if pairs not in _T:
            continue
        error = stdev(logs) / math.sqrt(pairs)
        if gain >= _LEAST_GAIN and mean > _T[pairs] * error:
            return Gain(gain, True)
        if pairs == max(_T) or math.exp(mean + error / 2) < _LEAST_GAIN:
            return Gain(gain, False)


def distance(losses: Sequence[float], others: Sequence[float]) -> float:
    """Return how far apart two runs' first losses are, as a share of their size."""
    pairs = list(zip(losses, others, strict=False))  # a slow task's trial ends sooner
    apart = sum(abs(ours - theirs) for ours, theirs in pairs)
    if not pairs or math.isnan(apart):
        return math.inf
    return apart / (sum(abs(ours) for ours, _ in pairs) or 1)


def tolerance(losses: Sequence[float], redrawn: Sequence[float], precision: object) -> float:
    """Allow for rounding, and for what other draws and last digits did to `redrawn`.

    Dropout and augmentation draw other numbers in another layout, in workers and when compiled.
    And training makes rounding grow, in a deep network within a few steps.
    """
    rounding = _ROUNDING_IN_16_BITS if "16" in str(precision) else _ROUNDING
    return max(rounding, 3 * distance(losses, redrawn))
