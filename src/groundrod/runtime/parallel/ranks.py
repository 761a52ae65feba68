"""Give each process its planned threads, start method and random numbers."""

import logging
import multiprocessing
import random
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from lightning.pytorch import Callback, LightningModule, Trainer, seed_everything
from torch.utils.data import DistributedSampler

from ..planning.plan import Plan
from . import guard

# Lightning's advice on things that the plan has settled, and its advertisements.
_SETTLED = (
    ".*does not have many workers",
    ".*is smaller than the logging interval",
    ".*GPU available but not used",
    ".*The `srun` command is available",
    ".*Checkpoint directory .* exists and is not empty",
    ".*callbacks used to create the checkpoint need to be provided",
    r".*`isinstance\(treespec, LeafSpec\)` is deprecated",
)
_CHATTER = (
    "GPU available",
    "TPU available",
    "\N{ELECTRIC LIGHT BULB} Tip",
    "Initializing distributed",
    "-" * 100,
    "LOCAL_RANK",
    "Loading `train_dataloader` to estimate",
    "Restoring states from",
    "Restored all states",
    "Loaded model weights from",
    "`Trainer.fit` stopped: `max_",
)


def prepare_process(plan: Plan, seed: int) -> None:
    """Before the model is built: every rank builds the same weights and the same data splits."""
    plan.export()
    _quieten()
    # A fork hangs in OpenMP if its parent has used several threads. Ranks raise the count again.
    torch.set_num_threads(1 if plan.start_method == "fork" else plan.threads)
    seed_everything(seed % 2**32, workers=True, verbose=False)


def seed_stream(*identity: int) -> None:
    """Seed torch, NumPy and `random` with a stream that belongs to `identity` alone."""
    seeds = np.random.SeedSequence([part % 2**64 for part in identity]).generate_state(3)
    torch.manual_seed(int(seeds[0]))
    np.random.seed(seeds[1])
    random.seed(int(seeds[2]))


class RankSetup(Callback):
    def __init__(self, plan: Plan, seed: int) -> None:
        self._plan = plan
        self._seed = seed
        self._first_epoch = 0

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update(state)
        _quieten()  # the first of our code to run in a spawned rank

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        torch.set_num_threads(self._plan.threads)
        multiprocessing.set_start_method(self._plan.worker_start_method, force=True)
        # The only hook that sees every loader, the user's plain ones too, before its workers start.
        strategy = trainer.strategy
        vars(strategy)["process_dataloader"] = partial(self._admit, strategy.process_dataloader)

    def on_load_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        self._first_epoch = checkpoint["epoch"] + 1

    def _admit(self, process: Callable[[object], object], loader: object) -> object:
        guard.check_loader(loader)
        if isinstance(sampler := getattr(loader, "sampler", None), DistributedSampler):
            sampler.set_epoch(self._first_epoch)  # workers fetch before Lightning sets it
        return process(loader)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # The weights and loaders exist, so from here dropout and exploration may differ by rank.
        seed_stream(self._seed, trainer.global_rank)

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # By epoch, so that a resumed run goes on with new numbers instead of the first ones again.
        seed_stream(self._seed, trainer.global_rank, trainer.current_epoch + 1)


def _quieten() -> None:
    for message in _SETTLED:
        warnings.filterwarnings("ignore", message)
    for name, logger in logging.root.manager.loggerDict.items():
        if name.startswith("lightning") and isinstance(logger, logging.Logger):
            logger.addFilter(_is_news)


def _is_news(record: logging.LogRecord) -> bool:
    return not record.getMessage().startswith(_CHATTER)
