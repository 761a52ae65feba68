"""Notice weights that reach the loss only through a gather that passes no gradient on."""

from collections.abc import Callable, Iterator
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor

from ...parallel import peers
from ..compat.gathers import hearing_gathers
from ..compat.hook_calls import hook_calls
from .alarm import Alarm


class CutGradients(Callback):
    """It looks at each epoch's first step. `self.all_gather` needs no look, as it is repaired."""

    def __init__(self, alarm: Alarm) -> None:
        self._alarm = alarm

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._trainer, self._looks = trainer, False

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._looks = pl_module.automatic_optimization
        self._gathered: dict[Tensor, str] = {}
        hook_calls(trainer).add(self._watch, "training_step".__eq__)

    def _watch(self, owner: object, name: str, call: Callable[[], Any]) -> Any:
        if not self._looks:
            return call()
        with hearing_gathers(
            lambda it, where: self._gathered.update(dict.fromkeys(_weights(it), where))
        ):
            return call()

    def on_before_optimizer_step(
        self, trainer: Trainer, pl_module: LightningModule, *_: Any
    ) -> None:
        if not self._looks:
            return
        self._looks, gathered = False, self._gathered
        named = pl_module.named_parameters()
        own = [(name, gathered[it]) for name, it in named if it in gathered and it.grad is None]
        hook_calls(trainer).remove(self._watch)
        for name, where in next(filter(None, peers.gather(own)), [])[:1]:
            self._alarm.error(
                "cut gradients",
                f"{name} gets no gradient, so it would never learn.\n  {where} gathers what it "
                "has computed with torch.distributed, which passes no gradient back.",
                "self.all_gather(tensor, sync_grads=True)",
                where,
            )


def _weights(tensor: Tensor) -> Iterator[Tensor]:
    waiting, seen = [tensor.grad_fn], set()
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += (it for it, _ in node.next_functions)
            yield from [node.variable] if hasattr(node, "variable") else []
