"""Cut a task down to a few batches."""

from dataclasses import replace

from lightning.pytorch import LightningModule, Trainer
from torch.utils.data import DataLoader, IterableDataset

from ...adapter.compat.strategies import on_each_loader
from ...adapter.loaders.workers import users_worker_init
from ...adapter.safeguards import boundary
from ...common.config.config import Config
from ...entries.containment import local_loggers
from .containment import Containment
from .monitors import settle_monitors
from .take import Take

EPOCHS = 2
# Schedules are often sized by it. With a multiple of three, none of OneCycleLR's usual shares
# comes to a single step, which it can't take.
BATCHES = 6
_LEFT_OUT = (
    *("fast_dev_run", "overfit_batches", "barebones", "min_epochs", "min_steps", "max_time"),
    *("profiler", "plugins", "sync_batchnorm", "default_root_dir", "val_check_interval"),
    *("check_val_every_n_epoch", "strategy"),
)


def shortened(config: Config, take: Take) -> Config:
    """The limits on epochs and steps stay, because the user's schedules may be sized by them."""
    given = {name: it for name, it in config.trainer.items() if name not in _LEFT_OUT}
    per_step = config.run.batches_per_step
    per_step = per_step and (2 if take.paired or take.ranks > 1 else min(per_step, 2))
    together = take.ranks if per_step and not take.paired else 1  # a limit is then all ranks'
    limits = {"train": BATCHES, "val": 2 * together, "test": 2}
    for stage, most in limits.items():
        own = given.get(name := f"limit_{stage}_batches")
        given[name] = own if own == 0 else most
    accumulate = min(given.get("accumulate_grad_batches", 1), 1 if take.paired else 2)
    given["accumulate_grad_batches"] = accumulate
    if config.script:
        given["default_root_dir"] = folder = str(config.run.dir)
        given["logger"] = local_loggers(given.get("logger"), folder)
    else:
        given["logger"] = given.get("logger") is not False
    if "16" in str(given.get("precision")) and not take.on_gpu:
        del given["precision"]  # a CPU's half precision has other rules than a GPU's
    checks = "off" if config.run.checks == "off" else "warn"
    run = {
        "checks": checks,
        "compile": False,
        **dict.fromkeys(("checkpoint_every", "checkpoint_steps", "validate_steps")),
        "batches_per_step": per_step,
        "exact_sums": False,
    }
    return replace(config, trainer=given, run=config.run.model_copy(update=run))


class Shortener(Containment):
    def __init__(self) -> None:
        self._validated = False

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        super().setup(trainer, pl_module, stage)
        on_each_loader(trainer.strategy, _with_few_workers)

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._validated |= not trainer.sanity_checking

    def before_monitors(self) -> None:
        settle_monitors(self.trainer, due=self._validated or not self.trainer.enable_validation)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        trainer.should_stop |= trainer.current_epoch + 1 >= EPOCHS


def _with_few_workers(loader: object) -> object:
    """Keep two workers at most. Where each costs an import, keep them only if they matter."""
    if not isinstance(loader, DataLoader) or not loader.num_workers:
        return loader
    method, init = boundary.start_method_of(loader), users_worker_init(loader)
    matter = method == "fork" or init or isinstance(loader.dataset, IterableDataset)
    parts = boundary.walk(boundary.workers_parts(loader))
    if matter and not any(boundary.obstacles(parts, method, "")):
        loader.num_workers = min(loader.num_workers, 2)
    else:
        loader.num_workers = loader.timeout = 0
    return loader
