"""`plan` for a script, which is run up to its first `fit`."""

import sys
from collections.abc import Callable
from contextlib import redirect_stdout
from typing import Any

from lightning.pytorch import Trainer

from ...adapter.compat.users_trainers import intercept
from ...adapter.error_report import describe
from ...common.config.config import Config
from ...common.errors import Refusal
from ...common.planning.facts import Facts
from ...common.planning.plan import Plan
from ..placement import ONE_CPU
from ..variation import Variation
from . import program
from .recipe import Planner, Recipe


class _Decided(BaseException):  # no Exception, which the script might catch
    def __init__(self, outcome: Plan | Refusal) -> None:
        self.outcome = outcome


def plan_script(config: Config, facts: Facts | None) -> Plan:
    program.prepare(config)
    planner = Planner(config, variation := Variation(), facts)

    def decide(work: Callable[[], Any]) -> Any:
        try:
            return work()
        except Refusal as refusal:
            raise _Decided(refusal) from None

    def construct(stock: Callable[..., None], trainer: Trainer, own: dict[str, Any]) -> None:
        recipe = decide(lambda: Recipe(config, own, planner, variation))
        stock(**recipe.config.trainer | ONE_CPU)  # the plan may be for another machine
        recipe.keep_in(trainer)

    def fit(stock: Callable[..., None], trainer: Trainer, arguments: dict[str, Any]) -> None:
        if recipe := Recipe.of(trainer):
            raise _Decided(decide(lambda: planner.plan(recipe.asked)))

    intercept("__init__", construct)
    intercept("fit", fit)
    try:
        with redirect_stdout(sys.stderr):
            program.run(config.script)
    except _Decided as decided:
        if isinstance(decided.outcome, Refusal):
            raise decided.outcome from None
        return decided.outcome
    except SystemExit as ending:
        if status := program.status_of(ending):
            name = program.name_of(config.script)
            raise Refusal(f"{name} exited with status {status} before it called fit().") from None
    except Refusal:
        raise
    except Exception as error:
        raise Refusal(describe(error, program.name_of(config.script), None)) from None
    raise program.never_fits(config.script)
