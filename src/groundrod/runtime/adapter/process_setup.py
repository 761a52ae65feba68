"""Give each process its planned threads, start method and environment."""

import multiprocessing
import os
import sys
from contextlib import suppress

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.strategies import FSDPStrategy

from ..common.config.settings import RunSettings
from ..common.planning.plan import Plan
from ..common.project import RUNTIME
from ..parallel import peers
from .checkpointing.weights import misfit
from .compat.dropout_masks import draw_masks_as_integers
from .compat.frozen_batches import allow_frozen_dataclasses
from .compat.loaders import keep_errors_whole
from .compat.max_pooling import pool_across_planes
from .compat.modules import compile_training_step
from .compat.noise import quieten
from .compat.sent_storages import keep_sent_storages
from .compat.strategies import (
    explain_misfits,
    make_weights_contiguous_in_setup,
    scale_only_gradients,
)
from .loaders.copies import share_mapped_files


def prepare_process(plan: Plan) -> None:
    """Put the plan into effect in this process, before the model is built."""
    plan.export()
    quieten(plan.sets_workers)
    keep_errors_whole()
    allow_frozen_dataclasses()
    keep_sent_storages()
    share_mapped_files()
    # A fork hangs in OpenMP if its parent has used several threads. Ranks raise the count again.
    torch.set_num_threads(1 if plan.start_method == "fork" else plan.threads)
    if sys.platform == "linux" and plan.accelerator == "cpu" and plan.devices > 1:
        # Under this policy a thread that wakes doesn't displace a running one. With every CPU busy,
        # that makes gloo's collectives, and so a small model's DDP step, markedly faster.
        with suppress(OSError):
            if os.sched_getscheduler(0) == os.SCHED_OTHER:
                os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


class RankSetup(Callback):
    """Does the set-up that must happen in each rank, once Lightning has started it."""

    def __init__(self, plan: Plan, run: RunSettings) -> None:
        self._plan, self._run = plan, run

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update(state)
        quieten(self._plan.sets_workers)  # the first of our code to run in a spawned rank

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        torch.set_num_threads(self._plan.threads)
        if self._run.matmul_precision:
            torch.set_float32_matmul_precision(self._run.matmul_precision)
        keep_sent_storages()  # for its loaders' workers
        allow_frozen_dataclasses()
        share_mapped_files()
        multiprocessing.set_start_method(self._plan.worker_start_method, force=True)
        if self._plan.worker_start_method == "forkserver":
            preloaded = [f"{RUNTIME}.adapter.loaders.forkserver", f"{RUNTIME}.entries.run"]
            multiprocessing.set_forkserver_preload(preloaded)
        if self._plan.accelerator == "cpu" and stage == "fit":
            pool_across_planes()
            draw_masks_as_integers()
        explain_misfits(trainer.strategy, misfit)
        scale_only_gradients(trainer.strategy)
        peers.group()  # now, while all ranks are together
        if isinstance(trainer.strategy, FSDPStrategy) and trainer.world_size == 1:
            make_weights_contiguous_in_setup(trainer.strategy)

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if mode := self._run.compile:
            compile_training_step(pl_module, mode if isinstance(mode, str) else None)
