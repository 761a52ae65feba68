"""One call of a script's `fit`, `validate`, `test` or `predict`, attached to the run."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from lightning.pytorch import Callback, LightningDataModule, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers.logger import DummyLogger

from ...adapter.attach import attach, attach_for_a_scripts_test
from ...adapter.checkpointing.reading import weights_only
from ...adapter.checkpointing.weights import match_keys
from ...adapter.compat.trainer import callbacks_of, set_callbacks
from ...adapter.compat.users_trainers import detaching, module_in
from ...adapter.settings import Settings
from ...adapter.setup_draws import SetupDraws
from ...adapter.task import Task
from ...common.config.config import Config
from ...common.protocol.messages import Opened
from ...common.storage.run_folder import RunFolder
from ..variation import Variation
from .continuing import Continuing


def task_in(arguments: dict[str, Any]) -> Task:
    given = (arguments.get("datamodule"), arguments.get("train_dataloaders"))
    data = next((it for it in given if isinstance(it, LightningDataModule)), None)
    return Task(module_in(arguments.get("model")), data)


def _monitors(trainer: Trainer) -> dict[str, str]:
    savers = (it for it in callbacks_of(trainer) if isinstance(it, ModelCheckpoint))
    return {
        it.monitor: it.mode for it in savers if it.monitor and it.monitor not in ("step", "epoch")
    }


def with_its_monitor(config: Config, trainer: Trainer) -> Config:
    """Rank the run by what the script's own checkpoints watch, unless run.monitor is set."""
    for monitor, mode in () if config.run.monitor else _monitors(trainer).items():
        return replace(config, run=config.run.model_copy(update={"monitor": monitor, "mode": mode}))
    return config


class Fit:
    def __init__(
        self, trainer: Trainer, task: Task, settings: Settings, opened: Opened, variation: Variation
    ) -> None:
        settings = variation.settings(settings)
        if settings.run.monitor in _monitors(trainer):  # the script keeps the best itself
            settings = replace(settings, run=settings.run.model_copy(update={"monitor": None}))
        self.task, self.settings, self.opened = task, settings, opened
        self.folder = RunFolder(opened.folder, opened.fit.number if opened.fit else 1)
        self.trainer, self.variation = trainer, variation

    def train(
        self, stock: Callable[..., None], arguments: dict[str, Any], extra: Sequence[Callback] = ()
    ) -> None:
        trainer, task, opened = self.trainer, self.task, self.opened
        if start := opened.checkpoint:
            arguments = arguments | {"ckpt_path": start, "weights_only": weights_only(start)}
            extra = [*extra, Continuing(trainer, opened.over)]
        elif not self.variation.is_a_run:  # its own checkpoint may be past the first epochs
            arguments = arguments | {"ckpt_path": None}
        draws = SetupDraws(self.settings.run.seed, self.folder.random, start is not None)
        settings = replace(self.settings, logs=False) if opened.over else self.settings
        with (
            self._without_logging(opened.over),
            detaching(trainer, vars(task).values()),
            task.model.register_load_state_dict_pre_hook(match_keys),
        ):
            set_callbacks(trainer, [*callbacks_of(trainer), *extra])
            attach(trainer, task, settings, opened, draws, self.variation.files(self.folder))
            self.variation.after_attaching(trainer)
            stock(**arguments)

    @contextmanager
    def _without_logging(self, wanted: bool) -> Iterator[None]:
        trainer, loggers = self.trainer, self.trainer.loggers
        if wanted and loggers:
            trainer.loggers = [Muted(str(self.folder.path))]
        try:
            yield
        finally:
            trainer.loggers = loggers if wanted else trainer.loggers

    def evaluate(self, trainer: Trainer, call: Callable[[], Any]) -> Any:
        """The Trainer may be another than the one that was fitted."""
        task, settings = self.task, replace(self.settings, draws_bar=False)
        with detaching(trainer, vars(task).values()):
            attach_for_a_scripts_test(
                trainer, settings, self.opened, self.variation.files(self.folder)
            )
            # The fit's own module and data split their rows as they did then.
            SetupDraws(settings.run.seed, self.folder.random, True).outside_a_trainer(vars(task))
            return call()


class Muted(DummyLogger):
    def __init__(self, folder: str) -> None:
        super().__init__()
        self._folder = folder

    @property
    def log_dir(self) -> str:
        return self._folder

    save_dir = log_dir
