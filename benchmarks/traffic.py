"""Count the collectives of one rank, as it would call them on several machines."""

import json
import os
from collections import Counter
from collections.abc import Callable
from functools import wraps
from math import inf
from typing import Any

import torch
from lightning.pytorch import LightningModule
from networks import WORK
from torch import distributed, nn
from torch.utils.data import DataLoader

from groundrod.runtime.adapter.checkpointing import periodic

# 100 steps that lie between two of the looks at steps 1, 2, 4 and so on, and an epoch's end.
_STEPS, _EPOCH = range(135, 235), 241
_KINDS = ("all_reduce", "all_gather", "broadcast", "scatter", "barrier")

del os.mkfifo  # without which the ranks share no memory
periodic._SECONDS_BETWEEN_LOOKS = inf  # as for quick steps, which many ranks on few CPUs don't take


class Counted(LightningModule):
    """The perceptron on batches of two rows, with a BatchNorm layer if it is to `normalise`."""

    def __init__(self, normalise: bool = False) -> None:
        super().__init__()
        layers = [*WORK["mlp"].network().children()]
        self.net = nn.Sequential(*layers[:2], *[nn.BatchNorm1d(128)] * normalise, *layers[2:])

    def on_fit_start(self) -> None:
        for kind in _KINDS:
            counting = _counting(kind, getattr(distributed, kind), self)
            setattr(distributed, kind, counting)
            setattr(distributed.distributed_c10d, kind, counting)

    def train_dataloader(self) -> DataLoader[Any]:
        rows: Any = range(2 * _EPOCH * self.trainer.world_size)
        return DataLoader(rows, 2, shuffle=True)

    def training_step(self, batch: torch.Tensor) -> torch.Tensor:
        loss: torch.Tensor = self.net(torch.rand(len(batch), 784)).square().mean()
        self.log("loss", loss)
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters())

    def on_train_batch_end(self, *_: Any) -> None:
        if self.global_step == _EPOCH + 1:
            self.print(json.dumps(_COUNTS))


_COUNTS: Counter[str] = Counter()


def _counting(kind: str, stock: Callable[..., Any], module: Counted) -> Callable[..., Any]:
    @wraps(stock)
    def call(*arguments: Any, **options: Any) -> Any:
        """The bytes are those of the result. Only DDP's gradients are not waited for at once."""
        step, result = module.global_step, arguments[0] if arguments else []
        size = sum(it.nbytes for it in (result if isinstance(result, list) else [result]))
        if not options.get("async_op") and (step in _STEPS or step == _EPOCH):
            when, share = ("step", 1 / len(_STEPS)) if step in _STEPS else ("epoch", 1)
            _COUNTS.update({f"{when}_{kind}": share, f"{when}_bytes": share * size})
        return stock(*arguments, **options)

    return call
