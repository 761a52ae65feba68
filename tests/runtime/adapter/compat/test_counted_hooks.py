from contextlib import nullcontext

import pytest
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.utilities import rank_zero_only

from groundrod.runtime.adapter.compat.counted_hooks import CountedHooks


def hooks_of(callback, numbers=range(1), unit=1):
    trainer = Trainer(callbacks=[callback], enable_checkpointing=False, enable_progress_bar=False)
    trainer.strategy.connect(LightningModule())
    return CountedHooks(trainer, numbers, unit, lambda _: nullcontext())


@pytest.mark.parametrize(
    ("hook", "counted"),
    [
        (lambda self, trainer, module, outputs, batch, batch_idx: batch_idx, True),
        (lambda self, trainer, module, *rest, **more: module, True),
        (rank_zero_only(lambda self, *rest: self), True),
        (lambda self, trainer, module, outputs, batch, batch_idx: outputs, False),
        (lambda self, trainer, module, outputs, batch, batch_idx: lambda: batch, False),
        (lambda self, trainer, module, outputs, *rest: rest[0], False),
        (lambda self, *rest: locals(), False),
    ],
)
def test_only_a_hook_that_cannot_see_its_batch_is_counted(hook, counted):
    assert bool(hooks_of(type("Own", (Callback,), {"on_train_batch_end": hook})())) == counted


def test_a_round_has_the_calls_of_the_counted_batches_that_begin_or_end_in_it():
    calls = []

    class Own(Callback):
        def on_train_batch_start(self, trainer, module, batch, batch_idx):
            calls.append(f"start {batch_idx}")

        def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
            calls.append(f"end {batch_idx}")

    hooks = hooks_of(own := Own(), range(3, 7), unit=2)
    for name in ("on_train_batch_start", "on_train_batch_end"):  # neither is due
        hooks.call(None, own, name, None, ())
    hooks.call_within_the_round()
    assert calls == ["end 1", "start 2", "end 2", "start 3"]
