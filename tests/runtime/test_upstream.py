"""If one of these fails after an upgrade, runtime/upstream.py must follow Lightning or torch."""

import inspect
from functools import partial
from operator import attrgetter
from unittest.mock import patch

import pytest
import torch
from lightning.pytorch import Callback, Trainer

from groundrod.runtime import upstream

import tiny


@pytest.mark.parametrize(
    "name",
    [
        "_run",
        "_logger_connector._first_loop_iter",
        "_signal_connector.register_signal_handlers",
        "strategy._layer_sync",
        "fit_loop._combined_loader_states_to_load",
        "fit_loop._data_fetcher",
        "fit_loop.on_iteration_done",
        "fit_loop.epoch_loop._num_ready_batches_reached",
        "fit_loop.epoch_loop._results.valid_items",
        "fit_loop.epoch_loop._broadcast_sigterm_tensor",
        "fit_loop.epoch_loop.automatic_optimization.optim_progress.optimizer.step.total.completed",
        "fit_loop.epoch_loop.manual_optimization.optim_step_progress.total.completed",
    ],
)
def test_private_name_exists(name):
    owner, _, last = f"trainer.{name}".rpartition(".")
    holder = type("Holder", (), {"trainer": Trainer(accelerator="cpu", strategy="ddp")})
    assert hasattr(attrgetter(owner)(holder), last), f"Lightning moved Trainer.{name}"


def test_epoch_loop_has_no_collective_but_the_one_that_is_switched_off():
    loop = type(Trainer(accelerator="cpu").fit_loop.epoch_loop)
    rest = inspect.getsource(loop).replace(inspect.getsource(loop._broadcast_sigterm_tensor), "")
    assert "self._broadcast_sigterm_tensor()" in inspect.getsource(loop.advance)
    for collective in ("broadcast", "barrier", "all_reduce", "all_gather"):
        assert f"distributed.{collective}" not in rest


class Witness(Callback):
    def __init__(self):
        self.calls = []
        for name in filter(lambda name: name.startswith("on_"), dir(Callback)):
            setattr(self, name, partial(self.note, name))

    def note(self, name, trainer, module, *args, **kwargs):
        self.calls.append((name, module._current_fx_name, len(args), sorted(kwargs)))


def test_trimmed_hook_calls_are_lightnings_own():
    """With a profiler, the calls go Lightning's way."""
    upstream.trim_step_overhead()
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
    upstream.trim_step_overhead()
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = Trainer(accelerator="cpu", max_steps=20, limit_val_batches=0, **quiet)
    with patch("inspect.getfullargspec", wraps=inspect.getfullargspec) as spy:
        trainer.fit(tiny.Line(), tiny.Points())
    assert 0 < spy.call_count < 20


def test_writes_are_counted():
    tensor = torch.zeros(1)
    before = upstream.write_count(tensor)
    assert upstream.write_count(tensor.add_(1)) > before
