import inspect
from functools import partial
from unittest.mock import patch

import torch
from lightning.pytorch import Callback, Trainer

from groundrod.runtime.compat.step_overhead import trim_step_overhead

import tiny


class Witness(Callback):
    def __init__(self):
        self.calls = []
        for name in filter(lambda name: name.startswith("on_"), dir(Callback)):
            setattr(self, name, partial(self.note, name))

    def note(self, name, trainer, module, *args, **kwargs):
        self.calls.append((name, module._current_fx_name, len(args), sorted(kwargs)))


def test_trimmed_hook_calls_are_lightnings_own():
    """With a profiler, the calls go Lightning's way."""
    trim_step_overhead()
    seen = []
    for profiler in (None, "simple"):
        torch.manual_seed(0)
        model, witness = tiny.Line(), Witness()
        quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
        trainer = Trainer(accelerator="cpu", max_epochs=2, profiler=profiler, **quiet)
        trainer.callbacks.append(witness)
        trainer.fit(model, tiny.Points())
        seen.append((witness.calls, model.seen, trainer.callback_metrics))
    assert seen[0] == seen[1]
    assert "[Callback]Witness.on_train_batch_end" in trainer.profiler.recorded_durations


def test_signatures_are_not_inspected_at_every_step():
    trim_step_overhead()
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = Trainer(accelerator="cpu", max_steps=20, limit_val_batches=0, **quiet)
    with patch("inspect.getfullargspec", wraps=inspect.getfullargspec) as spy:
        trainer.fit(tiny.Line(), tiny.Points())
    assert 0 < spy.call_count < 20
