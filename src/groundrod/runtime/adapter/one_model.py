"""Keep the ranks' models as one process would have it, beyond what the gradients see to."""

from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor, distributed, nn

from ..parallel import batch_norm, peers
from .compat import loop_events
from .compat.ddp import CompletingDDP, shared_parameters
from .compat.turn_loop import in_rounds
from .safeguards.drift import fingerprint
from .steps import Steps

_MOST_ROUNDS_UNMERGED = 64


class OneModel(Callback, loop_events.LoopListener):
    """Orders BatchNorm's statistics, and brings idle ranks up to date."""

    def __init__(self, steps: Steps) -> None:
        self._steps = steps
        self._statistics: batch_norm.OrderedStatistics | None = None
        self._ranks_of_rounds: list[list[int]] = []

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._trainer = trainer
        loop_events.listen(trainer, self)

    def before_epoch(self) -> None:
        layers = batch_norm.layers_in(self._trainer.lightning_module)
        self._layers = [it for it in layers if not isinstance(it, nn.SyncBatchNorm)]

    def after_fetch(self, number: int | None) -> None:
        if self._layers and self._statistics is None:
            self._statistics = batch_norm.OrderedStatistics(self._layers)
        self._is_open = True

    def _end_round(self) -> None:
        turns = in_rounds(self._trainer)
        if self._statistics is not None and self._is_open:
            self._statistics.end_round()
            ranks = self._trainer.world_size
            self._ranks_of_rounds.append(
                [it % ranks for it in turns.numbers] if turns else [*range(ranks)]
            )
        self._is_open = False

    def _merge(self) -> None:
        if self._statistics is not None and self._ranks_of_rounds:
            add = getattr(self._trainer.strategy, "add_up", distributed.all_reduce)
            self._statistics.merge(self._ranks_of_rounds, self._trainer.global_rank, add)
        self._statistics, self._ranks_of_rounds = None, []

    def on_before_optimizer_step(self, *_: Any, **__: Any) -> None:
        if in_rounds(self._trainer):
            self._end_round()
            self._merge()

    def on_train_batch_end(self, *_: Any, **__: Any) -> None:
        if not in_rounds(self._trainer):  # its step may go on after an optimizer's
            self._end_round()
            self._merge()

    before_validation = after_last_batch = _merge

    def after_batch(self) -> None:
        self._end_round()
        if len(self._ranks_of_rounds) >= _MOST_ROUNDS_UNMERGED:
            self._merge()
        wrapper, turns = self._trainer.strategy.model, in_rounds(self._trainer)
        if turns and isinstance(wrapper, CompletingDDP) and wrapper.exchanges_in_forward:
            turns.idle.exchanges = True
            self._steps.compute_on_every_rank("its training_step exchanges values between ranks")
        if turns and turns.some_are_idle:
            self.after_forward_with_idle_ranks()

    def after_forward_with_idle_ranks(self) -> None:
        """Give the idle ranks what the user's code has changed by hand, such as a teacher."""
        trainer, turns = self._trainer, in_rounds(self._trainer)
        if not turns or not isinstance(trainer.strategy.model, CompletingDDP):
            return
        module, leader = trainer.lightning_module, turns.numbers.start % trainer.world_size
        weights = shared_parameters(module)
        merged = {it for layer in self._layers for it in layer.buffers(recurse=False)}
        tensors = weights | {k: it for k, it in module.named_buffers() if it not in merged}
        groups = [group for each in trainer.optimizers for group in each.param_groups]
        own = {
            "tensors": {name: (it.shape, fingerprint(it)) for name, it in tensors.items()},
            "trainable": {name: it.requires_grad for name, it in weights.items()},
            "options": [{k: v for k, v in it.items() if isinstance(v, float)} for it in groups],
            "idle": turns.own is None,
        }
        ranks: list[Any] = peers.gather(own)
        led, idle = ranks[leader], [it["tensors"] for it in ranks if it["idle"]]
        for name, (shape, bits) in led["tensors"].items():
            fits = all(name in it["tensors"] and it["tensors"][name][0] == shape for it in ranks)
            if fits and any(it[name][1] != bits for it in idle):
                _follow(tensors[name], leader, turns.own is None)
        if turns.own is None:
            for name, weight in weights.items():
                weight.requires_grad = led["trainable"].get(name, weight.requires_grad)
            for group, options in zip(groups, led["options"], strict=False):
                group.update(options)


def _follow(tensor: Tensor, leader: int, is_idle: bool) -> None:
    sent = peers.copy_from(leader, tensor)
    if is_idle:
        tensor.data.copy_(sent)
