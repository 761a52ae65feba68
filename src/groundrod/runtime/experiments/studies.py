"""Make Optuna's studies. They stay in memory, since the trials' folders are the record."""

from typing import Any

import optuna

from ..reports.goals import Goal


def new_study(goal: Goal, **parts: Any) -> optuna.Study:
    optuna.logging.set_verbosity(optuna.logging.WARNING)  # it would announce each study
    highest = goal.direction == "max"
    return optuna.create_study(direction="maximize" if highest else "minimize", **parts)
