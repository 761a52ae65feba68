"""The story of a script's run, in each process that runs the script."""

import os
import sys
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any, NoReturn

from lightning.pytorch import LightningModule, Trainer

from ...adapter.compat.repeated_writes import RepeatedWrites
from ...adapter.compat.strategy_settings import saving_whole_files
from ...adapter.compat.users_trainers import Handler, intercept, is_only_a_search
from ...adapter.initial_weights import InitialWeights
from ...adapter.lent_mesh import lending_mesh
from ...adapter.media.callback import listen_to_the_finder
from ...adapter.read_files import read_files
from ...adapter.safeguards import heartbeat
from ...adapter.sharded_strategy import Sharding
from ...adapter.supervised_trainer import send_failure
from ...common.errors import Refusal
from ...common.protocol.channel import ask, tell
from ...common.protocol.messages import (
    Assignment,
    Finished,
    FitReturned,
    Opened,
    TestStarted,
)
from ...parallel.random_streams import seed_stream
from ..config_run import find_initial_weights
from ..planner import needs_mesh
from ..rendezvous import export_ranks
from ..variation import Variation
from . import program
from .continuing import OnStop, finish_own_wandb_run
from .deleted_files import DeletedFiles
from .ending import Ending
from .fitting import Fit, task_in
from .opening import Opener, has_followers, starts_its_ranks
from .ranks import Ranks
from .recipe import Planner, Recipe, alone
from .spawned_fit import train_in_new_ranks


class ScriptRun:
    def __init__(self, assignment: Assignment, variation: Variation) -> None:
        self._assignment, self._config, self._variation = assignment, assignment.config, variation
        self._name, self._rank = program.name_of(self._config.script), heartbeat.current().rank
        self._ranks, self._writes = Ranks(), RepeatedWrites(not self._rank)
        self._deleted = DeletedFiles()
        self._busy = False  # within a Trainer's call, where another Trainer is the user's affair
        self._returned = 0
        self._latest: Fit | None = None
        self._error: tuple[Exception, Trainer] | None = None

    def run(self) -> int:
        config = self._config
        read_files().begin()
        program.prepare(config)
        listen_to_the_finder()
        if self._rank:
            os.environ["WANDB_MODE"] = "disabled"  # or each rank would start a run of its own
        self._planner = Planner(config, self._variation)
        self._opener = Opener(self._assignment, self._variation, self._planner, self._ranks)
        intercept("__init__", self._unless_busy(self._construct))
        intercept("fit", self._unless_busy(self._fit))
        for method in ("validate", "test", "predict"):
            intercept(method, self._unless_busy(self._evaluate))
        if self._opener.repeats or self._planner.first_ranks:
            self._writes.begin()
        try:
            with program.unseeded_generators(config.run.seed) as self._entropy:
                if sys.platform != "win32":
                    os.register_at_fork(after_in_child=self._entropy.seed)
                program.run(config.script, self._opener.additions())
        except SystemExit as ending:
            status = program.status_of(ending)
            cause = ending.__context__ if status == 1 else None  # as Hydra ends after an error
            return self._end(status, cause if isinstance(cause, Exception) else None)
        except Exception as error:
            return self._end(1, error)
        return self._end(0, None)

    def _unless_busy(self, handler: Handler) -> Handler:
        def handle(stock: Callable[..., Any], trainer: Trainer, arguments: dict[str, Any]) -> Any:
            elsewhere = os.getpid() != pid or threading.current_thread() != threading.main_thread()
            if self._busy or (elsewhere and handler != self._fit):
                return stock(**arguments)
            if elsewhere:
                problem = f"{self._name} calls fit() outside its main thread or process."
                self._refuse(Refusal(problem, "one fit after the other, or the sweep command"))
            self._busy = True
            try:
                return handler(stock, trainer, arguments)
            except Refusal as refusal:
                self._refuse(refusal)
            finally:
                self._busy = False

        pid = os.getpid()
        return handle

    def _refuse(self, refusal: Refusal) -> NoReturn:
        """Keep it from the script, which might catch it and go on."""
        send_failure(refusal, self._name)
        while True:
            threading.Event().wait()  # for the supervisor, which ends every process

    def _construct(self, stock: Callable[..., None], trainer: Trainer, own: dict[str, Any]) -> None:
        recipe = Recipe(self._config, own, self._planner, self._variation)
        if recipe.plan.external:
            export_ranks()
        stock(**recipe.first_arguments())
        recipe.keep_in(trainer)

    def _fit(self, stock: Callable[..., None], trainer: Trainer, arguments: dict[str, Any]) -> None:
        if (recipe := Recipe.of(trainer)) is None:
            problem = f"{self._name} fits a Trainer that it has loaded from a file."
            raise Refusal(problem, "building the Trainer in the script")
        if is_only_a_search(trainer):
            self._planner.has_trained = True
            start = (
                None
                if self._opener.begun
                else find_initial_weights(self._config, task_in(arguments))
            )
            with alone(trainer):
                if start:
                    InitialWeights(start, self._config.run.init_parts).join(trainer)
                return stock(**arguments)
        self._opener.prepare(trainer, recipe, arguments)
        self._writes.end(for_now=self._opener.repeats)
        if self._ranks.are_apart:
            self._deleted.bring_back()  # for the further ranks, which catch up now
        fit = self._latest = self._opener.open(trainer, recipe, task_in(arguments))
        if not self._rank and self._variation.is_a_run:
            self._deleted.begin_fit(fit.folder.path, self._opener.begun)
        as_they_were = self._deleted.bring_back() if fit.opened.over else {}
        try:
            with self._mesh_for(trainer, arguments):
                self._train(fit, stock, arguments)
        except Exception as error:
            self._error = error, trainer
            raise
        self._returned += 1
        if self._rank == 0:
            ask(FitReturned())
        if not self._variation.is_a_run:
            ask(Finished())
        self._go_on(fit)
        if self._opener.repeats:
            self._writes.read_in_place(as_they_were)
        return None

    def _train(self, fit: Fit, stock: Callable[..., None], arguments: dict[str, Any]) -> None:
        self._entropy.seed()  # what the ranks and their workers make now is their own
        if starts_its_ranks(fit.settings.plan):
            train_in_new_ranks(fit, stock, arguments, self._writes)
            return
        self._planner.has_trained = True
        last_words = self._writes.remove_strays if self._rank else finish_own_wandb_run
        strategy = fit.trainer.strategy
        # The lines after the fit run without shards, and may load what its own callbacks save.
        whole_files = (
            saving_whole_files(strategy) if isinstance(strategy, Sharding) else nullcontext()
        )
        with self._writes.for_hooks_that_have_run(fit.opened.over), whole_files:
            fit.train(stock, arguments, [OnStop(last_words)])

    def _go_on(self, fit: Fit) -> None:
        """Return to the script, with the same random numbers in every rank and launch."""
        if isinstance(fit.trainer.strategy, Sharding):
            fit.trainer.strategy.make_whole()
        if has_followers(fit.settings.plan):
            self._ranks.part()
            if self._rank and not isinstance(message := self._ranks.pass_on(), Opened):
                self._leave(message)
            self._opener.announced = message if self._rank else None
        heartbeat.current().begin()
        self._deleted.end_fit()
        if self._rank or self._opener.repeats:
            self._writes.begin()
        seed_stream(fit.settings.run.seed, -6)
        self._entropy.seed(fit.settings.run.seed)

    def _evaluate(self, stock: Callable[..., Any], trainer: Trainer, given: dict[str, Any]) -> Any:
        with alone(trainer), self._mesh_for(trainer, given):
            if self._rank or not self._latest:
                return stock(**given)
            tell(TestStarted())
            try:
                return self._latest.evaluate(trainer, partial(stock, **given))
            finally:
                heartbeat.current().begin()

    def _mesh_for(self, trainer: Trainer, given: dict[str, Any]) -> AbstractContextManager[None]:
        module, recipe = given.get("model") or trainer.lightning_module, Recipe.of(trainer)
        lends = recipe and needs_mesh(recipe.asked, self._latest.opened if self._latest else None)
        is_a_module = isinstance(module, LightningModule)  # else Lightning says what is wrong
        return lending_mesh(module) if lends and is_a_module else nullcontext()

    def _leave(self, written: Any) -> NoReturn:
        """End a further rank where it waits, without the rest of the script."""
        self._writes.remove_strays(kept=written)
        heartbeat.current().end()
        if self._latest and self._latest.settings.plan.external:
            ask(Finished())
        os._exit(0)

    def _end(self, status: int, error: Exception | None) -> int:
        self._writes.end()
        if self._ranks.are_apart and not self._rank:
            self._ranks.pass_on(read_files().written())
        failed_fit = self._error and self._error[1]
        if self._error and (error or not self._returned):  # the script may have caught it
            error = error or self._error[0]
        ending = Ending(status, error, failed_fit, self._opener.begun, self._returned)
        if ending.report_failure(self._config.script, self._rank):
            return 1
        self._ranks.end()
        self._deleted.forget()
        read_files().report_at_the_end()
        ask(Finished())
        return 0
