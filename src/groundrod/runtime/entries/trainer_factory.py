"""Turn a config and its plan into Trainers."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from lightning.pytorch import Callback, Trainer
from lightning.pytorch.callbacks import Checkpoint, ProgressBar, WeightAveraging
from lightning.pytorch.utilities.exceptions import MisconfigurationException

from ..adapter.attach import attach, attach_for_testing, attach_without_a_supervisor
from ..adapter.helpers.team import Devices
from ..adapter.safeguards import boundary
from ..adapter.setup_draws import SetupDraws
from ..adapter.task import Task
from ..common.config.config import Config
from ..common.planning.plan import Plan
from ..common.protocol.messages import Opened
from ..common.storage.run_folder import RunFolder
from .objects.building import rejected
from .placement import further_devices, listed, placed, placed_alone, settings_of
from .targets import named_callbacks, trainer_arguments, trainer_places
from .variation import Variation

_SECONDS_ALONE = 10  # of the test that follows a fit, before further devices are worth starting


class TrainerFactory:
    """Builds the user's callbacks, loggers and plugins once, and gives them to each Trainer."""

    def __init__(self, config: Config, plan: Plan, variation: Variation | None = None) -> None:
        self._config, self._plan, self._variation = config, plan, variation or Variation()
        self._built, self._named = trainer_arguments(config), named_callbacks(config)
        callbacks: list[Callback] = [*listed(self._built.get("callbacks")), *self._named.values()]
        self._given = self._built | {"callbacks": callbacks}
        self._settings = settings_of(config, plan, self._given)

    def sent_to_ranks(self, task: Task) -> dict[str, Any]:
        return vars(task) | {"callbacks": self._named, "trainer": self._built}

    def check(self, task: Task) -> None:
        """Refuse what can't be sent to the ranks, and arguments that the Trainer rejects."""
        if self._plan.start_method in ("spawn", "fork"):
            boundary.check(self.sent_to_ranks(task), self._plan.start_method, "another rank")
        arguments = placed(self._given, self._config, self._plan)
        arguments.update(logger=False, callbacks=[*arguments["callbacks"]])
        try:
            Trainer(**arguments)
        except (MisconfigurationException, ValueError, TypeError, ImportError) as error:
            raise rejected(self._config, "trainer", trainer_places(self._config), error) from None

    def for_training(self, task: Task, opened: Opened, initial_weights: Path | None) -> Trainer:
        folder = RunFolder(opened.folder)
        trainer = _trainer(placed(self._given, self._config, self._plan), folder)
        settings = self._variation.settings(
            replace(self._settings, initial_weights=initial_weights)
        )
        self._draws = SetupDraws(settings.run.seed, folder.random, opened.checkpoint is not None)
        attach(trainer, task, settings, opened, self._draws, self._variation.files(folder))
        self._variation.after_attaching(trainer)
        return trainer

    def for_testing(self, opened: Opened, together: bool, recorded: bool = True) -> Trainer:
        """One that is not `recorded` logs nothing, and only gathers mistakes for the report."""
        folder = RunFolder(opened.folder)
        arguments = self._alone() if recorded else self._silent()
        if together:
            on_all = placed(self._given, self._config, self._plan)
            arguments |= {it: on_all[it] for it in ("strategy", "devices", "num_nodes", "plugins")}
        trainer, files = _trainer(arguments, folder), self._variation.files(folder)
        devices = Devices((), 0) if together else further_devices(self._plan, _SECONDS_ALONE)
        attach_for_testing(
            trainer, self._settings, opened if recorded else None, self._draws, files, devices
        )
        self._variation.after_attaching(trainer)
        return trainer

    def for_evaluation(self, folder: RunFolder, **changes: Any) -> Trainer:
        """Make a Trainer for `eval` or `predict`, which have no supervisor."""
        trainer = _trainer(self._silent() | changes, folder)
        attach_without_a_supervisor(trainer, self._settings, folder, further_devices(self._plan))
        return trainer

    def for_prediction(self, folder: RunFolder, whole: bool) -> Trainer:
        """`whole` lifts the config's limits on its batches."""
        lifted = {"limit_predict_batches": None, "fast_dev_run": False} if whole else {}
        return self.for_evaluation(folder, **lifted)

    def _alone(self) -> dict[str, Any]:
        # That callback would replace the checkpoint's averaged weights by the raw ones.
        callbacks = [it for it in self._given["callbacks"] if not isinstance(it, WeightAveraging)]
        return placed_alone(self._given | {"callbacks": callbacks}, self._plan)

    def _silent(self) -> dict[str, Any]:
        arguments = self._alone()
        callbacks = [it for it in arguments["callbacks"] if not isinstance(it, ProgressBar)]
        quiet = {"logger": False, "enable_progress_bar": False, "default_root_dir": None}
        return arguments | quiet | {"callbacks": callbacks}


def _trainer(arguments: dict[str, Any], folder: RunFolder) -> Trainer:
    """Leave out Lightning's own logger, checkpoints and summary, which the run replaces."""
    callbacks = [*arguments["callbacks"]]  # Lightning adds to the list
    changes: dict[str, Any] = {
        "callbacks": callbacks,
        "default_root_dir": arguments.get("default_root_dir") or folder.path,
        "logger": listed(arguments.get("logger")) or False,
        "enable_checkpointing": any(isinstance(it, Checkpoint) for it in callbacks),
        "enable_model_summary": bool(arguments.get("enable_model_summary")),
    }
    return Trainer(**arguments | changes)
