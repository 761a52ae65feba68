"""Notice code that changes the model with each batch, which ranks can't do one after the other."""

from collections.abc import Callable
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor
from torch.nn.parameter import is_lazy

from ..common.user_code import is_foreign_hook
from ..parallel import batch_norm, peers
from .compat import loop_events
from .compat.counted_hooks import keeps_time
from .compat.turn_loop import in_rounds
from .safeguards.drift import fingerprint
from .steps import Steps


class CarriedState(Callback, loop_events.LoopListener):
    """Looks in rounds 1, 2, 4 and so on, at buffers, frozen weights and gradients."""

    def __init__(self, steps: Steps) -> None:
        self._steps = steps
        self._changed = ""

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._trainer = trainer
        loop_events.listen(trainer, self)

    def before_epoch(self) -> None:
        if turns := in_rounds(self._trainer):
            wanted = self._steps.step.batches > 1 and not self._steps.step.bound
            turns.idle.onlooker = self._look if wanted else None

    def _look(self, owner: object, name: str, call: Callable[[], Any]) -> Any:
        if owner is not None and (
            not is_foreign_hook(getattr(owner, name)) or keeps_time(owner, name)
        ):
            return call()
        before, result = self._state(name), call()
        after = self._state(name)
        if changed := next((it for it in after if before.get(it, after[it]) != after[it]), None):
            self._changed = self._changed or f"{changed} in {name}"
        return result

    def _state(self, hook: str) -> dict[str, tuple[int, ...]]:
        module = self._trainer.lightning_module
        weights = dict(module.named_parameters())
        tensors: dict[str, Tensor | None]
        if hook == "on_after_backward":
            tensors = {f"the gradient of {name}": it.grad for name, it in weights.items()}
        else:
            ordered = {it for layer in batch_norm.layers_in(module) for it in layer.buffers()}
            saved, buffers = module.state_dict().keys(), module.named_buffers()  # and no caches
            tensors = {name: it for name, it in buffers if name in saved and it not in ordered}
            tensors |= {name: it for name, it in weights.items() if not it.requires_grad}
        present = ((name, it) for name, it in tensors.items() if it is not None and not is_lazy(it))
        return {name: fingerprint(it) for name, it in present}

    def after_batch(self) -> None:
        turns = in_rounds(self._trainer)
        looked = turns and turns.idle.onlooker and turns.idle.is_watched
        if turns and looked and (found := next(filter(None, peers.gather(self._changed)), None)):
            self._steps.carries(found)
            turns.idle.onlooker = None
