"""Decide which trials go on, by Optuna's asynchronous successive halving."""

import math
from collections import defaultdict
from collections.abc import Sequence

import optuna

from ..reports.goals import Goal
from .search_space import Hyperband
from .studies import new_study


class Halving:
    """Each rung is a study of its own. So the rungs can lie wherever the sweep file puts them, and
    a sweep that goes on can enter its earlier trials in any order.
    """

    def __init__(self, hyperband: Hyperband, goal: Goal) -> None:
        self._rungs, self._goal = hyperband.rungs, goal
        pruner = optuna.pruners.SuccessiveHalvingPruner(1, max(2, round(hyperband.eta)))
        self._studies: dict[int, optuna.Study] = defaultdict(lambda: new_study(goal, pruner=pruner))
        self._passed: dict[tuple[int, int], bool] = {}  # by the trial's number and the rung

    def keeps(self, number: int, values: Sequence[float]) -> bool:
        """Enter a trial at each rung that it has reached, and tell whether it passed the last."""
        reached = [rung for rung in self._rungs if rung <= len(values)]
        for rung in reached:
            if (number, rung) not in self._passed:
                finite = filter(math.isfinite, values[:rung])
                entrant = self._studies[rung].ask()
                entrant.report(min(finite, key=self._goal.order, default=math.nan), step=1)
                self._passed[number, rung] = not entrant.should_prune()
        return not reached or self._passed[number, reached[-1]]
