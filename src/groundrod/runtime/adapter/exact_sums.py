"""`run.exact_sums`: add up a step's gradients as one process does, batch after batch."""

from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor

from ..common.errors import Refusal
from ..parallel import peers
from .compat import loop_state
from .compat.ddp import CompletingDDP, shared_parameters
from .compat.turn_loop import in_rounds


class ExactSums(Callback):
    """Each rank keeps its batches' gradients apart, and gets all others' when the step closes."""

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        wrapper, turns = trainer.strategy.model, in_rounds(trainer)
        if not (turns and isinstance(wrapper, CompletingDDP)) or wrapper.communication:
            raise Refusal(
                "run.exact_sums needs DDP without a communication hook, and a run that does not "
                "depend on its devices.",
                "run.exact_sums=false",
            )
        wrapper.register_comm_hook(None, _as_they_are)
        turns.ranks_average = False
        self._by_batch: dict[int, dict[str, Tensor]] = {}

    def on_after_backward(self, trainer: Trainer, pl_module: LightningModule) -> None:
        weights, turns = shared_parameters(pl_module), in_rounds(trainer)
        if turns and turns.own is not None:
            gradients = {name: it.grad for name, it in weights.items() if it.grad is not None}
            self._by_batch[turns.own] = {k: it.to("cpu", copy=True) for k, it in gradients.items()}
        for weight in weights.values():
            weight.grad = None
        if loop_state.step_is_due(trainer):
            by_batch = {k: it for rank in peers.gather(self._by_batch) for k, it in rank.items()}
            self._by_batch = {}
            for number in sorted(by_batch):
                for name, part in by_batch[number].items():
                    part, so_far = part.to(weights[name].device), weights[name].grad
                    weights[name].grad = part if so_far is None else so_far + part


def _as_they_are(
    _: Any, bucket: torch.distributed.GradBucket
) -> torch.futures.Future[torch.Tensor]:
    done: torch.futures.Future[Tensor] = torch.futures.Future()
    done.set_result(bucket.buffer())
    return done
