"""Run a module's steps in another process than its Trainer's."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.loops.fetchers import _PrefetchDataFetcher
from lightning.pytorch.utilities import move_data_to_device

from ...common.project import RUNTIME
from .patching import replace


def read_through(trainer: Trainer, reader: Callable[[Iterator[Any]], Iterator[Any]]) -> None:
    """Have the loop that has just started take its items from `reader`, if it fetches them."""
    fetcher = trainer._active_loop._data_fetcher  # type: ignore[union-attr]
    if isinstance(fetcher, _PrefetchDataFetcher) and (items := fetcher.iterator) is not None:
        replace(fetcher, "iterator", reader(iter(items.__next__, None)))


@contextmanager
def pickled_alone(module: LightningModule) -> Iterator[None]:
    """Within the block the module has none of the run's forward hooks."""
    with ExitStack() as stack:
        hooks = stack.enter_context(patch.dict(module._forward_hooks))
        for key in [
            k for k, it in hooks.items() if getattr(it, "__module__", "").startswith(RUNTIME)
        ]:
            del hooks[key]
        yield


class _NoTrainer:
    def __getattr__(self, name: str) -> Any:
        raise RuntimeError(f"the step uses trainer.{name}")


def without_a_trainer(module: LightningModule, log: Callable[..., None]) -> LightningModule:
    """Any use of the Trainer raises, where Lightning would make up an answer."""
    replace(module, "_trainer", _NoTrainer())
    replace(module, "log", log)
    return module


def transferred(
    module: LightningModule, batch: Any, device: torch.device, numbers: tuple[int, ...], hooks: bool
) -> Any:
    if not hooks:
        return move_data_to_device(batch, device)
    batch = module.on_before_batch_transfer(batch, numbers[1])
    batch = module.transfer_batch_to_device(batch, device, numbers[1])
    return module.on_after_batch_transfer(batch, numbers[1])
