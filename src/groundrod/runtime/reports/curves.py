"""Turn a metric's values into the points of a small chart."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

Point = tuple[float, float]

_MOST_POINTS = 400


@dataclass(frozen=True)
class Curve:
    first_step: float
    last_step: float
    low: float
    high: float
    points: list[Point]  # scaled so that both axes run from 0 to 1


def curve(points: Sequence[Point]) -> Curve | None:
    """Thin and scale `(step, value)` pairs. Fewer than two finite values make no curve."""
    points = [point for point in points if math.isfinite(point[1])]
    if len(points) < 2:
        return None
    # Each stretch is drawn by its lowest and highest point, so that no spike is lost.
    size = math.ceil(2 * len(points) / _MOST_POINTS)
    stretches = (points[start : start + size] for start in range(0, len(points), size))
    kept = [
        point
        for part in stretches
        for point in sorted({pick(part, key=lambda point: point[1]) for pick in (min, max)})
    ]
    (left, right), (low, high) = ((min(axis), max(axis)) for axis in zip(*kept, strict=True))
    scaled = [((x - left) / (right - left or 1), (y - low) / (high - low or 1)) for x, y in kept]
    return Curve(left, right, low, high, scaled)
