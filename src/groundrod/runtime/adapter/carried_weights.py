"""Notice code that changes frozen weights or gradients with each batch, alike on all ranks."""

from collections.abc import Callable
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from torch.nn.parameter import is_lazy

from ..parallel import peers
from .compat import loop_events
from .compat.counted_hooks import keeps_time
from .compat.hook_calls import hook_calls
from .compat.turn_loop import in_rounds
from .safeguards.drift import fingerprint
from .state.sites import BATCH_HOOKS
from .steps import Steps


class CarriedWeights(Callback, loop_events.LoopListener):
    """Ranks can't do that one after the other. It looks in rounds 1, 2, 4 and so on."""

    def __init__(self, steps: Steps) -> None:
        self._steps = steps

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._trainer, self._rounds, self._looks, self._changed = trainer, 0, False, ""
        loop_events.listen(trainer, self)

    def after_fetch(self, number: int | None) -> None:
        self._rounds += 1
        self._looks = self._rounds.bit_count() == 1 and in_rounds(self._trainer) is not None
        self._looks = self._looks and self._steps.step.batches > 1 and not self._steps.step.bound
        if self._looks:
            hook_calls(self._trainer).add(self._look, BATCH_HOOKS.__contains__)

    def _look(self, owner: object, name: str, call: Callable[[], Any]) -> Any:
        if keeps_time(owner, name):
            return call()
        before, result = self._state(name), call()
        after = self._state(name)
        if changed := next((it for it in after if before.get(it, after[it]) != after[it]), None):
            self._changed = self._changed or f"{changed} in {name}"
        return result

    def _state(self, hook: str) -> dict[str, tuple[int, ...]]:
        weights = self._trainer.lightning_module.named_parameters()
        if hook == "on_after_backward":
            tensors = {f"the gradient of {name}": it.grad for name, it in weights}
        else:
            tensors = {name: it for name, it in weights if not it.requires_grad}
        present = ((name, it) for name, it in tensors.items() if it is not None and not is_lazy(it))
        return {name: fingerprint(it) for name, it in present}

    def after_batch(self) -> None:
        if self._looks:
            hook_calls(self._trainer).remove(self._look)
            if found := next(filter(None, peers.gather(self._changed)), None):
                self._steps.carries(found)
