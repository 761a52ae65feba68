"""Runs that differ only by chance: their mean, their spread, and whether a lead is real."""

import math
import re
import statistics
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from .curves import Point
from .goals import Goal
from .run_view import RunView, spelled
from .table import number

# Student's t for two groups of so many runs, at the 5% level.
_CONVINCING = {2: 4.3, 3: 2.8, 4: 2.4, 5: 2.3}


def is_a_seed(key: str) -> bool:
    return bool(re.search(r"(^|[._])(seed|random_state)$", key))


def alike(runs: Sequence[RunView]) -> list[list[RunView]]:
    """Group the finished runs that differ only in their seeds.

    Runs with the very same settings stay apart, because what differs there is the code.
    """
    groups: dict[object, list[RunView]] = defaultdict(list)
    seen: Counter[object] = Counter()
    for run in runs:
        settings = tuple(sorted((key, spelled(value)) for key, value in run.settings.items()))
        seen[settings] += 1
        shared = tuple(pair for pair in settings if not is_a_seed(pair[0]))
        groups[(shared, seen[settings]) if run.status == "finished" else run].append(run)
    return list(groups.values())


@dataclass(frozen=True)
class Spread:
    values: Sequence[float]  # at least one

    @property
    def mean(self) -> float:
        return statistics.mean(self.values)

    @property
    def deviation(self) -> float | None:
        """The sample standard deviation."""
        return statistics.stdev(self.values) if len(self.values) > 1 else None

    def cells(self) -> list[str]:
        deviation = "" if self.deviation is None else number(self.deviation)
        extremes = map(number, (min(self.values), max(self.values)))
        return [number(self.mean), deviation, *extremes, str(len(self.values))]


def describe_lead(goal: Goal, first: tuple[str, Spread], second: tuple[str, Spread]) -> str:
    """Say how far the best group is ahead of the next, by Welch's t."""
    (name, ours), (rival, theirs) = first, second
    lead = abs(ours.mean - theirs.mean)
    if not lead:
        return f"{name} and {rival} are level in the {goal}."
    line = f"{name} is ahead of {rival} by {number(lead)} in the {goal}"
    if ours.deviation is None or theirs.deviation is None:
        return f"{line}. One run can't show whether that is chance: add seeds."
    error = math.hypot(*((it.deviation or 0) / len(it.values) ** 0.5 for it in (ours, theirs)))
    if not error:
        return f"{line}, and their runs don't vary."
    needed = _CONVINCING.get(min(len(ours.values), len(theirs.values)), 2.2)
    verdict = "That is unlikely to be chance" if lead / error > needed else "That may be chance"
    return f"{line}, or {lead / error:.1f} standard errors. {verdict}: it takes {needed}."


def mean_and_band(curves: Sequence[Sequence[Point]]) -> tuple[list[Point], list[Point]]:
    """Return the mean curve, and the outline from the lowest run to the highest.

    Each step counts the runs that reach it.
    """
    axes = [np.array(curve, dtype=float).T for curve in curves]
    steps = max(axes, key=lambda it: it[0][-1] - it[0][0])[0]
    values = np.array([np.interp(steps, x, y, left=np.nan, right=np.nan) for x, y in axes])
    mean, low, high = (
        list(zip(steps.tolist(), over(values, axis=0).tolist(), strict=True))
        for over in (np.nanmean, np.nanmin, np.nanmax)
    )
    return mean, low + high[::-1]
