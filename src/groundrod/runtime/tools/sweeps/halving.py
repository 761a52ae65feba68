"""Decide which trials go on, by asynchronous successive halving."""

import math
import os
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from pydantic import TypeAdapter

from ...common.errors import Refusal
from ...common.project import PACKAGE
from ...common.protocol.messages import MayGoOn
from ...common.storage.metrics_file import MetricsFile
from ...common.storage.run_folder import RunFolder
from ...supervisor.reports.goals import Goal
from .search_space import Hyperband

_VARIABLE = f"{PACKAGE.upper()}_EARLY_STOPPING"


def history(trial: Path, metric: str) -> list[float]:
    with suppress(Refusal):
        return MetricsFile(RunFolder(trial).metrics).values(metric)[1]
    return []


@dataclass(frozen=True)
class Rules:
    hyperband: Hyperband
    goal: Goal
    folder: Path  # of the sweep

    def for_a_job(self) -> dict[str, str]:
        """Return the variable by which a job judges itself, even once the sweep is gone."""
        return {_VARIABLE: TypeAdapter(Rules).dump_json(self).decode()}


class Judge:
    """It goes by the trials' own files. Those that came to a rung earlier must be beaten there."""

    def __init__(self, rules: Rules, is_alone: bool = False) -> None:
        self._rules, self._is_alone = rules, is_alone
        self._halving = Halving(rules.hyperband, rules.goal)
        if not is_alone:
            self._enter_all_but(None)

    @classmethod
    def of_this_job(cls) -> "Judge | None":
        text = os.environ.pop(_VARIABLE, None)
        return cls(TypeAdapter(Rules).validate_json(text), is_alone=True) if text else None

    def __call__(self, question: MayGoOn) -> bool:
        if self._is_alone:
            self._enter_all_but(question.folder.name)
        return self._keeps(question.folder)

    def _enter_all_but(self, name: str | None) -> None:
        for trial in sorted(self._rules.folder.glob("trial-*/")):
            if trial.name != name and trial.name.removeprefix("trial-").isdecimal():
                self._keeps(trial)

    def _keeps(self, trial: Path) -> bool:
        number = int(trial.name.removeprefix("trial-"))
        return self._halving.keeps(number, history(trial, self._rules.goal.metric))


class Halving:
    def __init__(self, hyperband: Hyperband, goal: Goal) -> None:
        self._hyperband, self._sign = hyperband, -1 if goal.direction == "max" else 1
        self._losses: dict[int, list[float]] = defaultdict(list)  # of each rung's entrants
        self._passed: dict[tuple[int, int], bool] = {}  # by the trial's number and the rung

    def keeps(self, number: int, values: Sequence[float]) -> bool:
        """Enter a trial at each rung that it has reached, and tell whether it passed the last."""
        reached = [rung for rung in self._hyperband.rungs if rung <= len(values)]
        for rung in reached:
            if (number, rung) not in self._passed:
                counted = values[rung - 1 if self._hyperband.strict else 0 : rung]
                losses = [self._sign * it for it in counted if math.isfinite(it)]
                self._passed[number, rung] = bool(losses) and self._enter(rung, min(losses))
        return not reached or self._passed[number, reached[-1]]

    def _enter(self, rung: int, loss: float) -> bool:
        (entrants := self._losses[rung]).append(loss)
        places = max(1, int(len(entrants) / self._hyperband.eta))
        return sum(it < loss for it in entrants) < places
