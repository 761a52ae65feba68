"""Plan each of a script's fits, refuse what can be refused, and open it in the run."""

import json
import os
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from lightning.pytorch import Trainer

from ...adapter.checkpointing.reading import read_checkpoint
from ...adapter.checkpointing.resumable import check_resumable
from ...adapter.compat.trainer import callbacks_of
from ...adapter.compat.users_trainers import place_anew
from ...adapter.process_setup import prepare_process
from ...adapter.read_files import read_files
from ...adapter.safeguards import boundary, heartbeat
from ...adapter.safeguards.alarm import Alarm
from ...adapter.task import Task
from ...common.errors import Refusal
from ...common.planning.plan import Plan
from ...common.project import PACKAGE
from ...common.protocol.channel import ask
from ...common.protocol.messages import (
    Assignment,
    Opened,
    OpenRun,
    ScriptsFit,
)
from ...common.storage.run_folder import POSITION
from ...parallel.random_streams import seed_of
from ..config_run import find_initial_weights
from ..placement import settings_of
from ..rendezvous import open_run
from ..variation import Variation
from . import hydra_folder, program, seeds
from .fitting import Fit, task_in, with_its_monitor
from .ranks import Ranks
from .recipe import Planner, Recipe

_ADDITIONS = f"{PACKAGE.upper()}_SCRIPT_ADDITIONS"  # passes rank 0's on to the ranks that it starts


class Opener:
    def __init__(
        self, assignment: Assignment, variation: Variation, planner: Planner, ranks: Ranks
    ) -> None:
        self._assignment, self._config, self._variation = assignment, assignment.config, variation
        self._planner, self._ranks = planner, ranks
        self._name, self._rank = program.name_of(self._config.script), heartbeat.current().rank
        self._earlier = assignment.script.fits if assignment.script else []
        self._first_plan: Plan | None = None
        self._rows = self._earlier[-1].rows if self._earlier else 0  # of metrics.csv, that stay
        self.begun = 0
        self.announced: Opened | None = None  # the next fit, by rank 0

    @property
    def repeats(self) -> bool:
        """Whether an earlier launch has come to the next fit."""
        return self.begun < len(self._earlier)

    def additions(self) -> Sequence[Sequence[object]]:
        """Return the arguments that the script gets beyond its own."""
        earlier = self._assignment.script
        return earlier.additions if earlier else [*json.loads(os.environ.get(_ADDITIONS, "[]"))]

    def prepare(self, trainer: Trainer, recipe: Recipe, arguments: dict[str, Any]) -> None:
        self.begun += 1
        plan = self._plan(recipe)
        if plan != recipe.plan or (recipe.fitted and starts_its_ranks(plan)):
            place_anew(trainer, recipe.arguments_for(plan))
        recipe.plan, recipe.fitted = plan, True
        prepare_process(plan)
        self._check(trainer, task_in(arguments), recipe, arguments)

    def _plan(self, recipe: Recipe) -> Plan:
        """Plan again, since the script may have used a GPU since it built the Trainer."""
        plan, first = self._planner.plan(recipe.asked), self._first_plan
        if first is None:
            own = self._planner.first_ranks is None
            self._first_plan = (
                self._variation.with_working_link(plan, recipe.asked) if own else plan
            )
            return self._first_plan
        if not (has_followers(first) or has_followers(plan)):
            return plan
        if (plan.ranks, plan.strategy) != (first.ranks, first.strategy):
            raise Refusal(
                f"{self._name} fitted with {first.strategy} on {first.ranks} process(es), and now "
                f"asks for {plan.strategy} on {plan.ranks}. Its ranks can start only once.",
                f"trainer.strategy={first.strategy} trainer.devices={first.devices}, for all fits",
            )
        return first

    def _check(self, trainer: Trainer, task: Task, recipe: Recipe, given: dict[str, Any]) -> None:
        loaders = {name: it for name, it in given.items() if name.endswith("_dataloaders")}
        callbacks = {type(it).__name__: it for it in callbacks_of(trainer)}
        sent = vars(task) | loaders | {"callbacks": callbacks}
        self._variation.after_building(recipe.asked, sent)
        if starts_its_ranks(recipe.plan):
            boundary.check(sent, str(recipe.plan.start_method), "another rank")
        if self.begun <= len(self._earlier) and self._rank == 0:
            then = self._earlier[self.begun - 1].seed
            seeds.require_as_at_first(self._name, then, torch.initial_seed())
        start, config = self._assignment.checkpoint, recipe.config
        if start and self.begun == len(self._earlier):
            self._rows = check_resumable(start, task.model, config.trainer, config.origins)
        elif start and self.begun == 1:  # it is a later fit's, and the run opens with this one
            self._rows = int(read_checkpoint(start).get(POSITION, {}).get("rows", 0))

    def open(self, trainer: Trainer, recipe: Recipe, task: Task) -> Fit:
        config, plan, script = self._config, recipe.plan, self._config.script
        additions = hydra_folder.additions(script[1 + (script[0] == "-m") :])
        os.environ.setdefault(_ADDITIONS, json.dumps(additions))
        own = ScriptsFit(self.begun, torch.initial_seed(), trainer.global_step, additions)
        fresh = self.begun == 1 >= len(self._earlier) and not self._assignment.checkpoint
        weights = find_initial_weights(config, task) if fresh else None
        if self.begun == 1:
            read_files().report({"script": [it.rpartition("=")[2] for it in script]})
            request = OpenRun(with_its_monitor(config, trainer), plan, self._rows, own)
            opened = open_run(request)
        elif self.announced:
            opened = self.announced
        else:
            opened = ask(OpenRun(config, plan, 0, own))
            if self._ranks.are_apart:
                self._ranks.pass_on(opened)
        self._ranks.rejoin()
        first = opened.fit or own
        alarm = Alarm(config.run.checks)
        seeds.compare_with_rank_zero(self._name, first.seed, own.seed, self._rank, alarm)
        seed = seed_of(config.run.seed, first.seed, self.begun)
        run = recipe.config.run.model_copy(update={"seed": seed})
        known = replace(config, run=run, origins=recipe.config.origins)
        settings = replace(settings_of(known, plan, recipe.config.trainer), initial_weights=weights)
        return Fit(trainer, task, settings, opened, self._variation)


def starts_its_ranks(plan: Plan) -> bool:
    """Tell whether each fit has ranks of its own, and the script's process is none of them."""
    return plan.start_method in ("spawn", "fork")


def has_followers(plan: Plan) -> bool:
    """Tell whether further ranks run the script too."""
    return plan.ranks > 1 and not starts_its_ranks(plan)
