"""Turn a config and its plan into Trainers."""

from pathlib import Path
from typing import Any

from lightning.pytorch import Callback, LightningDataModule, LightningModule, Trainer
from lightning.pytorch.callbacks import ProgressBar, WeightAveraging
from lightning.pytorch.plugins import CheckpointIO, ClusterEnvironment
from lightning.pytorch.plugins.environments import LightningEnvironment, TorchElasticEnvironment
from lightning.pytorch.strategies import Strategy, StrategyRegistry
from lightning.pytorch.utilities.exceptions import MisconfigurationException
from lightning.pytorch.utilities.model_helpers import is_overridden

from .config.layers import Config
from .config.targets import instantiate, rejected, trainer_arguments
from .errors import Refusal
from .parallel import guard
from .parallel.hogwild.strategy import HogwildStrategy
from .parallel.joining import PATIENCE
from .parallel.ranks import RankSetup
from .planning.plan import Plan
from .results.review import Review
from .runs.checkpoints import AtomicCheckpointIO, BestCheckpoint, InitialWeights
from .runs.finite import FiniteCheck
from .runs.folder import RunFolder
from .runs.keeping import Keeper
from .runs.link import Opened
from .runs.pulse import Phases
from .runs.reporting import Progress, Reporter, ReportingTrainer, RunLogger
from .runs.resuming import Resumer
from .runs.throughput import Throughput


class TrainerBuilder:
    def __init__(self, config: Config, plan: Plan) -> None:
        self._config = config
        self._plan = plan
        self._given = trainer_arguments(config)
        self._named = instantiate(config, "callbacks", config.values["callbacks"])
        self._callbacks = _listed(self._given.get("callbacks")) + _listed([*self._named.values()])

    def check(self, model: LightningModule, data: LightningDataModule | None) -> None:
        """Refuse now what Lightning would only fail on once the run has begun."""
        for hook in ("training_step", "configure_optimizers"):
            if not is_overridden(hook, model):
                raise Refusal(f"{self._config.label('model')}: the module has no {hook}().")
        if not is_overridden("train_dataloader", data or model):
            raise Refusal(
                f"there is no training data: {type(data or model).__name__} has no "
                "train_dataloader().",
                "add that method, or name a LightningDataModule in data._target_",
            )
        if self._plan.start_method in ("spawn", "fork"):
            sent = {"model": model, "data": data, "callbacks": self._named, "trainer": self._given}
            guard.check(sent, self._plan.start_method, "another rank")
        arguments = self._arguments(parallel=True)
        arguments["logger"] = False
        try:
            Trainer(**arguments)
        except (MisconfigurationException, ValueError, TypeError, ImportError) as error:
            raise rejected(self._config, "trainer", self._given, error) from None

    def for_training(self, opened: Opened, initial_weights: Path | None) -> Trainer:
        arguments = self._recorded(self._arguments(parallel=True), opened)
        callbacks, run = arguments["callbacks"], self._config.values["run"]
        folder, resumer = RunFolder(opened.folder), Resumer(self._config.values)
        callbacks += [FiniteCheck(), resumer]
        if initial_weights and not opened.checkpoint:
            callbacks.insert(0, InitialWeights(initial_weights))
        if not arguments.get("barebones"):
            callbacks.append(Throughput())
            if arguments.get("enable_checkpointing") is not False:
                if run["monitor"]:
                    callbacks.append(BestCheckpoint(folder, run["monitor"], run["mode"]))
                callbacks.append(Keeper(folder, run["checkpoint_every"], resumer))
        return ReportingTrainer(**arguments)

    def for_testing(self, opened: Opened) -> Trainer:
        arguments = self._recorded(self._arguments(parallel=False), opened)
        arguments["callbacks"].append(Review())
        return ReportingTrainer(**arguments)

    def for_review(self, folder: RunFolder) -> Trainer:
        arguments = self._unrecorded(folder)
        arguments["callbacks"] += [Phases(), Review()]
        return ReportingTrainer(**arguments)

    def for_evaluation(self, folder: RunFolder) -> Trainer:
        """Outside a run."""
        return Trainer(**self._unrecorded(folder))

    def _unrecorded(self, folder: RunFolder) -> dict[str, Any]:
        arguments = self._arguments(parallel=False)
        callbacks = [each for each in arguments["callbacks"] if not isinstance(each, ProgressBar)]
        return arguments | {
            "callbacks": [RankSetup(self._plan, self._config.values["run"]), *callbacks],
            "logger": False,
            "enable_progress_bar": False,
            "default_root_dir": folder.path,
        }

    def _arguments(self, parallel: bool) -> dict[str, Any]:
        plan = self._plan
        plugins = _listed(self._given.get("plugins"))
        # With its own environment, Lightning doesn't hand the launch to a SLURM job around us.
        cluster = (
            TorchElasticEnvironment() if parallel and plan.external else LightningEnvironment()
        )
        ours = {ClusterEnvironment: cluster, CheckpointIO: AtomicCheckpointIO()}
        for kind, plugin in ours.items():
            if not any(isinstance(given, kind) for given in plugins):
                plugins.append(plugin)
        accelerator, devices = plan.accelerator, plan.gpu_ids or plan.devices
        callbacks = list(self._callbacks)
        if not parallel:
            # It would replace the checkpoint's averaged weights by the raw ones.
            callbacks = [each for each in callbacks if not isinstance(each, WeightAveraging)]
            devices = plan.gpu_ids[:1] if plan.gpu_ids else 1
        elif plan.strategy == "hogwild":  # CPU processes, which place their own replicas
            accelerator, devices = "cpu", plan.devices
        return self._given | {
            "accelerator": accelerator,
            "devices": devices,
            "num_nodes": plan.num_nodes if parallel else 1,
            "strategy": self._strategy() if parallel else "auto",
            "plugins": plugins,
            "callbacks": callbacks,
        }

    def _strategy(self) -> Strategy | str:
        if self._plan.start_method is None:
            return "auto"
        if self._plan.strategy == "hogwild":
            return HogwildStrategy(
                [f"{self._plan.accelerator}:{i}" for i in self._plan.gpu_ids or []]
                or self._plan.replica_device,
                self._config.values["hogwild"]["optimizer_state"],
                "fork" if self._plan.start_method == "fork" else "spawn",
            )
        entry = StrategyRegistry[self._plan.strategy]
        options = entry["init_params"] | {
            "process_group_backend": self._plan.backend,
            "timeout": PATIENCE,
        }
        strategy: Strategy = entry["strategy"](**options)
        return strategy

    def _recorded(self, arguments: dict[str, Any], opened: Opened) -> dict[str, Any]:
        """Add what ties a Trainer to the supervisor."""
        callbacks: list[Callback] = arguments["callbacks"]
        callbacks[:0] = [RankSetup(self._plan, self._config.values["run"]), Phases(), Reporter()]
        arguments["default_root_dir"] = arguments.get("default_root_dir") or opened.folder
        if arguments.get("barebones"):
            return arguments
        if arguments.get("enable_model_summary") is None:
            arguments["enable_model_summary"] = False
        own_bar = any(isinstance(callback, ProgressBar) for callback in callbacks)
        if arguments.get("enable_progress_bar") is not False and not own_bar:
            callbacks.append(Progress())
        if arguments.get("logger") is not False:
            arguments["logger"] = [RunLogger(opened), *_listed(arguments.get("logger"))]
        return arguments


def _listed(value: Any) -> list[Any]:
    items = value if isinstance(value, list) else [value]
    return [item for item in items if not isinstance(item, bool | None)]
