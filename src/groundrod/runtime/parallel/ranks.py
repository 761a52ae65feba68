"""Give each process its planned threads, start method and random numbers."""

import logging
import multiprocessing
import os
import random
import signal
import sys
import threading
import warnings
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
import torch
from lightning.pytorch import Callback, LightningModule, Trainer, seed_everything
from lightning.pytorch.strategies import FSDPStrategy
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

from ..planning.plan import Plan
from ..project import PACKAGE
from ..runs.pulse import ignore_terminal
from . import guard

_WORKER_GRACE_SECONDS = 12
# Lightning's advice on things that the plan has settled, and its advertisements.
_SETTLED = (
    ".*does not have many workers",
    ".*is smaller than the logging interval",
    ".*Total length of `list` across ranks is zero",  # a task's way to say "no test set"
    ".*GPU available but not used",
    "The AccumulateGrad node's stream",  # Lightning builds DDP on a side stream on purpose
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
    if sys.platform == "linux" and plan.accelerator == "cpu" and plan.devices > 1:
        # Under this policy a thread that wakes doesn't displace a running one. With every CPU busy,
        # that makes gloo's collectives, and so a small model's DDP step, markedly faster.
        with suppress(OSError):
            if os.sched_getscheduler(0) == os.SCHED_OTHER:
                os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    seed_everything(seed % 2**32, workers=True, verbose=False)


def seed_stream(*identity: int) -> None:
    """Seed torch, NumPy and `random` with a stream that belongs to `identity` alone."""
    seeds = np.random.SeedSequence([part % 2**64 for part in identity]).generate_state(3)
    torch.manual_seed(int(seeds[0]))
    np.random.seed(seeds[1])
    random.seed(int(seeds[2]))


class RankSetup(Callback):
    def __init__(self, plan: Plan, run: dict[str, Any]) -> None:
        self._plan = plan
        self._seed = run["seed"]
        self._compile = run["compile"]

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update(state)
        _quieten()  # the first of our code to run in a spawned rank

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        torch.set_num_threads(self._plan.threads)
        multiprocessing.set_start_method(self._plan.worker_start_method, force=True)
        if self._plan.worker_start_method == "forkserver":
            preloaded = [f"{__package__}.forkserver", f"{PACKAGE}.train"]
            multiprocessing.set_forkserver_preload(preloaded)
        # The only hook that sees every loader, the user's plain ones too, before its workers start.
        strategy = trainer.strategy
        vars(strategy)["process_dataloader"] = partial(self._admit, strategy.process_dataloader)
        if isinstance(strategy, FSDPStrategy) and trainer.world_size == 1:
            vars(strategy)["setup"] = partial(_set_up_contiguous, strategy.setup)

    def _admit(self, process: Callable[[object], object], loader: object) -> object:
        guard.check_loader(loader)
        if isinstance(loader, DataLoader) and loader.num_workers:
            loader.worker_init_fn = partial(_outlast_sigterm, loader.worker_init_fn)
        return process(loader)

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        wrapper = trainer.strategy.model
        many_cpus = trainer.world_size > 2 and self._plan.accelerator == "cpu"
        if many_cpus and isinstance(wrapper, DistributedDataParallel):
            wrapper.register_comm_hook(None, _average_in_double)
        if self._compile:
            # Not the module's wrapper, which would change the keys of its checkpoints.
            mode = None if self._compile is True else self._compile
            vars(pl_module)["training_step"] = torch.compile(pl_module.training_step, mode=mode)
            vars(pl_module)["log"] = torch.compiler.disable(pl_module.log)  # it has many breaks

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # The weights and loaders exist, so from here dropout and exploration may differ by rank.
        seed_stream(self._seed, trainer.global_rank)

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # By epoch, so that a resumed run goes on with new numbers instead of the first ones again.
        seed_stream(self._seed, trainer.global_rank, trainer.current_epoch + 1)

    def on_test_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        seed_stream(self._seed)  # so that `eval` repeats the run's own test


def _set_up_contiguous(setup: Callable[[Trainer], None], trainer: Trainer) -> None:
    """With a single rank, torch's FSDP scrambles the gradients of channels_last weights."""
    for weight in trainer.lightning_module.parameters():
        weight.data = weight.data.contiguous()
    setup(trainer)


def _outlast_sigterm(init: Callable[[int], None] | None, worker: int) -> None:
    """A scheduler sends SIGTERM to every process. The rank needs its workers until it has saved."""

    def exit_later(number: int, frame: object) -> None:
        timer = threading.Timer(_WORKER_GRACE_SECONDS, os._exit, [128 + number])
        timer.daemon = True
        timer.start()

    ignore_terminal()
    signal.signal(signal.SIGTERM, exit_later)
    if init:
        init(worker)


def _average_in_double(
    state: object, bucket: torch.distributed.GradBucket
) -> torch.futures.Future[torch.Tensor]:
    """DDP regroups gradients after its first step, which changes the order of a sum of three or
    more. In double precision that doesn't show, so a resumed run's first step is like any other."""
    dtype, ranks = bucket.buffer().dtype, torch.distributed.get_world_size()
    wide = bucket.buffer().to(torch.promote_types(dtype, torch.float64))
    summed = torch.distributed.all_reduce(wide, async_op=True).get_future()
    average: torch.futures.Future[torch.Tensor] = summed.then(
        lambda done: (done.value()[0] / ranks).to(dtype)
    )
    return average


def _quieten() -> None:
    for message in _SETTLED:
        warnings.filterwarnings("ignore", message)
    for name, logger in logging.root.manager.loggerDict.items():
        if name.startswith("lightning") and isinstance(logger, logging.Logger):
            logger.addFilter(_is_news)


def _is_news(record: logging.LogRecord) -> bool:
    return not record.getMessage().startswith(_CHATTER)
