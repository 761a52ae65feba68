"""Patches and private names of Lightning's strategies."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.strategies import (
    FSDPStrategy,
    ModelParallelStrategy,
    ParallelStrategy,
    Strategy,
)
from torch.optim import Optimizer

from .patching import wrap

SHARDING = (FSDPStrategy, ModelParallelStrategy)


def on_each_loader(strategy: Strategy, prepare: Callable[[object], object]) -> None:
    """Wrap `process_dataloader`, so that `prepare` can replace a loader before it is read.

    No callback hook sees a plain DataLoader that early.
    """
    wrap(strategy, "process_dataloader", _prepare_and_process, prepare)


def _prepare_and_process(
    stock: Callable[[object], object], prepare: Callable[[object], object], dataloader: object
) -> object:
    return stock(prepare(dataloader))


def explain_misfits(strategy: Strategy, explain: Callable[[RuntimeError], Exception]) -> None:
    """Wrap `load_model_state_dict`, which Lightning calls before any callback sees a checkpoint."""
    wrap(strategy, "load_model_state_dict", _load_or_explain, explain)


def _load_or_explain(
    stock: Callable[..., None],
    explain: Callable[[RuntimeError], Exception],
    *args: Any,
    **kwargs: Any,
) -> None:
    try:
        stock(*args, **kwargs)
    except RuntimeError as error:
        if not str(error).startswith("Error(s) in loading state_dict"):
            raise
        raise explain(error) from None


def before_setup(strategy: Strategy, prepare: Callable[[LightningModule], None]) -> None:
    """Wrap the strategy's `setup`, which follows `configure_model`, and wraps or shards the module.

    No hook runs between the two.
    """
    wrap(strategy, "setup", _prepare_and_set_up, prepare)


def _prepare_and_set_up(
    stock: Callable[[Trainer], None], prepare: Callable[[LightningModule], None], trainer: Trainer
) -> None:
    prepare(trainer.lightning_module)
    stock(trainer)


def make_weights_contiguous_in_setup(strategy: Strategy) -> None:
    """With a single rank, torch's FSDP scrambles the gradients of `channels_last` weights."""
    before_setup(strategy, _make_contiguous)


def _make_contiguous(module: LightningModule) -> None:
    for weight in module.parameters():
        weight.data = weight.data.contiguous()


def syncs_batchnorm(strategy: Strategy) -> bool:
    """Tell whether `sync_batchnorm=True` was given, which the Trainer doesn't show."""
    return isinstance(strategy, ParallelStrategy) and strategy._layer_sync is not None


def scale_only_gradients(strategy: Strategy) -> None:
    """Have a gradient scaler take a step exactly if there are gradients, as happens without one.

    Lightning goes by whether this rank's last batch has returned None. But others may have added
    gradients, and without any the scaler raises "No inf checks were recorded".
    """
    if getattr(strategy.precision_plugin, "scaler", None) is not None:
        wrap(strategy.precision_plugin, "optimizer_step", _with_closure, _loss_if_gradients)


def _with_closure(
    stock: Callable[..., Any],
    through: Callable[..., Any],
    optimizer: Optimizer,
    model: LightningModule,
    closure: Callable[[], Any],
    **options: Any,
) -> Any:
    if model.automatic_optimization:
        closure = partial(through, closure, optimizer)
    return stock(optimizer, model=model, closure=closure, **options)


def _loss_if_gradients(closure: Callable[[], Any], optimizer: Optimizer) -> Any:
    loss = closure()
    if all(it.grad is None for group in optimizer.param_groups for it in group["params"]):
        return None
    return torch.zeros(()) if loss is None else loss


def zero_for_a_skip(strategy: ParallelStrategy, output: Any) -> Any:
    """Replace a `training_step`'s None by a loss that reaches no parameter.

    Lightning refuses None on several ranks, because the others would wait for this one's gradients.
    """
    module = strategy.lightning_module
    if output is None and strategy.world_size > 1 and module and module.automatic_optimization:
        return torch.zeros((), device=strategy.root_device, requires_grad=True)
    return output
