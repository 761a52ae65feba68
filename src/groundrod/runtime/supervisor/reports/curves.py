"""Keep a metric's values in a fixed amount of memory, for a chart."""

import math
from collections.abc import Sequence
from operator import itemgetter
from typing import Any, NamedTuple

from ...common.config.settings import Direction

Point = tuple[float, float]  # a step and a value

_value = itemgetter(1)


class _Stretch(NamedTuple):
    low: Point
    high: Point
    steps: float  # their sum
    values: float  # likewise
    size: int

    def joined(self, later: "_Stretch") -> "_Stretch":
        return _Stretch(
            min(self.low, later.low, key=_value),
            max(self.high, later.high, key=_value),
            self.steps + later.steps,
            self.values + later.values,
            self.size + later.size,
        )


class Series:
    """Takes any number of values, and keeps the extremes and the mean of each stretch of them.

    Up to `most` values, which must be an even number, each is a stretch of its own.
    """

    def __init__(self, most: int = 200) -> None:
        self.last = math.nan
        self._most = most
        self._stretches: list[_Stretch] = []
        self._size, self._room = 1, 0  # of a stretch, and what is left of the last one

    def extend(self, steps: Sequence[float], values: Sequence[float]) -> None:
        self.last = values[-1]
        if not math.isfinite(sum(values)):
            finite = [number for number, value in enumerate(values) if math.isfinite(value)]
            steps, values = [steps[i] for i in finite], [values[i] for i in finite]
        start = 0
        while start < len(values):
            if not self._room and len(self._stretches) == self._most:
                pairs = zip(self._stretches[::2], self._stretches[1::2], strict=True)
                self._stretches, self._size = [a.joined(b) for a, b in pairs], 2 * self._size
            end = start + (self._room or self._size)
            part = values[start:end]
            low, high = ((steps[start + part.index(it)], it) for it in (min(part), max(part)))
            stretch = _Stretch(low, high, sum(steps[start:end]), sum(part), len(part))
            self._stretches.append(self._stretches.pop().joined(stretch) if self._room else stretch)
            self._room, start = (self._room or self._size) - len(part), start + len(part)

    def state(self) -> list[Any]:
        return [self.last, self._size, self._room, self._stretches]

    def with_state(self, state: list[Any]) -> "Series":
        self.last, self._size, self._room, stretches = state
        self._stretches = [_Stretch((*it[0],), (*it[1],), *it[2:]) for it in stretches]
        return self

    def best(self, direction: Direction) -> Point | None:
        """Return the first point with the best finite value."""
        if direction == "min":
            return min((it.low for it in self._stretches), key=_value, default=None)
        return max((it.high for it in self._stretches), key=_value, default=None)

    def extremes(self) -> list[Point]:
        """Return the lowest and the highest point of each stretch, so that no spike is lost."""
        return [point for it in self._stretches for point in sorted({it.low, it.high})]

    def means(self) -> list[Point]:
        """Return the mean of each stretch, which keeps overlaid curves apart."""
        means = [(it.steps / it.size, it.values / it.size) for it in self._stretches]
        return [point for point in means if math.isfinite(point[1])]
