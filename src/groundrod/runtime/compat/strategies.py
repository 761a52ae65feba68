"""Patches and private names of Lightning's strategies."""

from collections.abc import Callable
from functools import partial

from lightning.pytorch import Trainer
from lightning.pytorch.strategies import ParallelStrategy, Strategy


def on_each_loader(strategy: Strategy, prepare: Callable[[object], None]) -> None:
    """Wrap `process_dataloader`, so that `prepare` gets each loader before its workers start.

    No callback hook sees a plain DataLoader that early.
    """
    stock = strategy.process_dataloader
    vars(strategy)["process_dataloader"] = partial(_prepare_and_process, prepare, stock)


def _prepare_and_process(
    prepare: Callable[[object], None], stock: Callable[[object], object], loader: object
) -> object:
    prepare(loader)
    return stock(loader)


def make_weights_contiguous_in_setup(strategy: Strategy) -> None:
    """Wrap the strategy's `setup`, which follows `configure_model` and shards the weights.

    With a single rank, torch's FSDP scrambles the gradients of `channels_last` weights.
    """
    vars(strategy)["setup"] = partial(_set_up_contiguous, strategy.setup)


def _set_up_contiguous(stock: Callable[[Trainer], None], trainer: Trainer) -> None:
    for weight in trainer.lightning_module.parameters():
        weight.data = weight.data.contiguous()
    stock(trainer)


def syncs_batchnorm(strategy: ParallelStrategy) -> bool:
    """Tell whether `sync_batchnorm=True` was given, which the Trainer doesn't show."""
    return strategy._layer_sync is not None
