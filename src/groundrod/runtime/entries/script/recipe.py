"""A script's Trainer: its own arguments under the command line's, and their plan."""

import copy
import multiprocessing
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any, Self

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.accelerators import Accelerator
from lightning.pytorch.strategies import Strategy, StrategyRegistry

from ...adapter.compat.users_trainers import place_anew
from ...common.config.config import Config
from ...common.config.origins import Origin, Origins
from ...common.errors import Refusal, suggest
from ...common.planning.facts import Facts
from ...common.planning.plan import OWN_STRATEGIES, Plan
from ...common.user_code import current_place
from ..machine import gather_facts
from ..placement import listed, placed, placed_alone
from ..targets import named_callbacks, trainer_arguments
from ..variation import Variation

_FORKING = ("hogwild", "ddp_fork", "ddp_notebook")


class Planner:
    """Make it before the script starts."""

    def __init__(self, config: Config, variation: Variation, facts: Facts | None = None) -> None:
        self._variation, self._facts = variation, facts
        self.first_ranks = Plan.current()  # in a further rank, which follows that plan
        self.has_trained = False  # after which autograd's threads make a fork unsafe
        if str(config.trainer.get("strategy")).lower().startswith(_FORKING):
            torch.set_num_threads(1)  # a fork hangs in OpenMP if its parent has used several
        self._threads = torch.get_num_threads()
        self._workers: str | None = None
        self._own_threads: int | None = None

    def plan(self, config: Config) -> Plan:
        if self.first_ranks:
            return self.first_ranks
        if self._facts is None:  # only once, as a launch leaves its variables in the environment
            self._facts = gather_facts()
            self._workers = multiprocessing.get_start_method(allow_none=True)
            own = torch.get_num_threads()
            self._own_threads = own if own != self._threads else None
        if config.run.threads == "auto" and self._own_threads:
            config = replace(
                config, run=config.run.model_copy(update={"threads": self._own_threads})
            )
        if self.has_trained and config.hogwild.start_method == "auto":
            spawning = config.hogwild.model_copy(update={"start_method": "spawn"})
            config = replace(config, hogwild=spawning)
        facts = replace(self._facts, accelerator_touched=torch.cuda.is_initialized())
        plan = self._variation.plan(config, facts)
        if plan.start_method == "fork" and self._threads > 1:
            reason = "more would hang in a fork of a script that has used several"
            plan = replace(plan, threads=1, reasons=plan.reasons | {"threads": reason})
        if self._workers in ("spawn", "forkserver"):
            reasons = plan.reasons | {"worker_start_method": "as the script has set it"}
            plan = replace(plan, worker_start_method=self._workers, reasons=reasons)
        # The script may use a GPU beside a Trainer on the CPU.
        kept = {k: it for k, it in plan.environment.items() if k != "CUDA_VISIBLE_DEVICES"}
        return replace(plan, environment=kept)


class Recipe:
    """It stays with its Trainer, but does not go with it to another process."""

    def __init__(
        self, config: Config, own: dict[str, Any], planner: Planner, variation: Variation
    ) -> None:
        place = Origin(current_place() or "the script")
        origins = Origins({f"trainer.{name}": place for name in own} | config.origins)
        typed = {name: it for name, it in config.trainer.items() if name == "strategy"}
        arguments = _in_the_planners_terms(own) | trainer_arguments(config) | typed
        named = named_callbacks(config).values()
        arguments["callbacks"] = [*listed(arguments.get("callbacks")), *named]
        self.asked = replace(config, trainer=arguments, origins=origins)
        _require_known_strategy(self.asked)
        self.config = variation.adapt(self.asked)
        self._strategy = copy.copy(self.config.trainer.get("strategy"))  # as yet in no Trainer
        self.plan = planner.plan(self.asked)
        self.fitted = False

    def first_arguments(self) -> dict[str, Any]:
        return placed(self.config.trainer, self.config, self.plan)

    def arguments_for(self, plan: Plan) -> dict[str, Any]:
        fresh = {"strategy": copy.copy(self._strategy)} if self._strategy else {}
        config = replace(self.config, trainer=self.config.trainer | fresh)
        return placed(config.trainer, config, plan)

    def arguments_alone(self, local_rank: int) -> dict[str, Any]:
        return placed_alone(self.config.trainer, self.plan, local_rank)

    def keep_in(self, trainer: Trainer) -> None:
        vars(trainer).update(recipe=self)

    @classmethod
    def of(cls, trainer: Trainer) -> "Recipe | None":
        recipe: Recipe | None = vars(trainer).get("recipe") or None
        return recipe

    def __deepcopy__(self, memo: Any) -> Self:
        return copy.copy(self)

    def __copy__(self) -> Self:
        twin = object.__new__(type(self))
        vars(twin).update(vars(self))
        return twin

    def __reduce__(self) -> tuple[Any, ...]:
        return str, ()


@contextmanager
def alone(trainer: Trainer) -> Iterator[None]:
    """Use one process within the block, so that each row counts once."""
    recipe = Recipe.of(trainer)
    with ExitStack() as stack:
        if recipe and recipe.plan.start_method:
            stack.callback(place_anew(trainer, recipe.arguments_alone(trainer.local_rank)))
        yield


def _in_the_planners_terms(own: dict[str, Any]) -> dict[str, Any]:
    """Spell the devices as a config does. Lightning takes more forms."""
    own = {k: it for k, it in own.items() if it is not None or k not in ("devices", "strategy")}
    if isinstance(accelerator := own.get("accelerator"), Accelerator):
        own["accelerator"] = accelerator.name()
    if isinstance(devices := own.get("devices"), str) and devices.strip().isdecimal():
        own["devices"] = int(devices)
    elif isinstance(devices, Sequence) and not isinstance(devices, str):
        own["devices"] = [*devices]
    return own


def _require_known_strategy(config: Config) -> None:
    name = config.trainer.get("strategy", "auto")
    known = (*OWN_STRATEGIES, *StrategyRegistry.available_strategies())
    if not isinstance(name, Strategy | dict) and str(name).lower() not in known:
        label = config.origins.label("trainer.strategy")
        raise Refusal(f"{label} is {name!r}, which is no strategy. {suggest(name, known)}")
