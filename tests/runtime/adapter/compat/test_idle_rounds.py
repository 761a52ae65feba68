from contextlib import ExitStack

import pytest
import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.trainer import call

from groundrod.runtime.adapter.compat.idle_rounds import IdleRounds


class Hook(Callback):
    def __init__(self, action):
        self.action, self.calls, self.kept = action, 0, []

    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        self.calls += 1
        self.kept.append(batch_idx)
        self.action(self, outputs)


def in_an_idle_round(action):
    trainer, module = (
        Trainer(
            callbacks=[hook := Hook(action)], enable_checkpointing=False, enable_progress_bar=False
        ),
        LightningModule(),
    )
    trainer.strategy.connect(module)
    idle = IdleRounds(trainer)
    with ExitStack() as this_round:
        batch = idle.enter(this_round, None, True, range(1))
        assert module.training_step(module._on_before_batch_transfer(batch)) is None
        call._call_callback_hooks(trainer, "on_train_batch_end", {}, batch, 7)
    assert "training_step" not in vars(module)
    return hook.calls, hook.kept


def test_a_hook_that_needs_no_batch_runs():
    assert in_an_idle_round(lambda hook, outputs: None) == (1, [7])


@pytest.mark.parametrize(
    "action",
    [
        lambda hook, outputs: outputs["loss"],
        lambda hook, outputs: outputs.get("loss"),
        lambda hook, outputs: len(outputs),
        lambda hook, outputs: isinstance(outputs, dict),
        lambda hook, outputs: torch.stack([outputs]),
        lambda hook, outputs: hook.kept.append(outputs),
        lambda hook, outputs: setattr(hook, "last", outputs),
    ],
)
def test_a_hook_that_uses_or_keeps_the_batch_is_undone(action):
    assert in_an_idle_round(action) == (0, [])


def test_any_other_error_is_raised():
    with pytest.raises(ZeroDivisionError):
        in_an_idle_round(lambda hook, outputs: 1 / 0)
