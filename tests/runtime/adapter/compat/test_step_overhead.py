import ast
import hashlib
import inspect
from functools import partial
from unittest.mock import patch

import pytest
import torch
from lightning.pytorch import Callback
from lightning.pytorch.trainer import call
from lightning.pytorch.trainer.connectors.logger_connector import result
from lightning.pytorch.utilities import signature_utils

from groundrod.runtime.adapter.compat import step_overhead
from groundrod.runtime.adapter.compat.step_overhead import trim_step_overhead

import tiny


class Witness(Callback):
    def __init__(self):
        self.calls = []
        for name in filter(lambda name: name.startswith("on_"), dir(Callback)):
            setattr(self, name, partial(self.note, name))

    def note(self, name, trainer, module, *args, **kwargs):
        self.calls.append((name, module._current_fx_name, len(args), sorted(kwargs)))


def test_trimmed_hook_calls_are_lightnings_own(make_trainer):
    """With a profiler, the calls go Lightning's way."""
    trim_step_overhead()
    seen = []
    for profiler in (None, "simple"):
        torch.manual_seed(0)
        model, witness = tiny.Line(), Witness()
        trainer = make_trainer(max_epochs=2, num_sanity_val_steps=2, profiler=profiler)
        trainer.callbacks.append(witness)
        trainer.fit(model, tiny.Points())
        seen.append((witness.calls, model.seen, trainer.callback_metrics))
    assert seen[0] == seen[1]
    assert "[Callback]Witness.on_train_batch_end" in trainer.profiler.recorded_durations


def test_signatures_are_not_inspected_at_every_step(make_trainer):
    trim_step_overhead()
    trainer = make_trainer(max_steps=20, limit_val_batches=0)
    with patch("inspect.getfullargspec", wraps=inspect.getfullargspec) as spy:
        trainer.fit(tiny.Line(), tiny.Points())
    assert 0 < spy.call_count < 20


def test_logged_values_are_not_moved_at_every_step(make_trainer):
    trim_step_overhead()
    with patch.object(result, "move_data_to_device", wraps=result.move_data_to_device) as spy:
        make_trainer(max_steps=20, limit_val_batches=0).fit(tiny.Line(), tiny.Points())
    assert 0 < spy.call_count < 20


@pytest.mark.parametrize(
    ("module", "name", "fingerprint"),
    [
        (call, "_call_callback_hooks", "c0549cbe7000"),
        (call, "_call_lightning_module_hook", "5f052a5d2b39"),
        (call, "_call_strategy_hook", "c84b702bec9f"),
        (result, "to", "6d3d4055822a"),
        (signature_utils, "is_param_in_hook_signature", "d2b65f6fa124"),
    ],
)
def test_replaced_function_is_as_it_was_when_it_was_replaced(module, name, fingerprint):
    """If not, read the new one, make the patch do the same, and put its fingerprint here."""
    source = inspect.getsource(module)
    functions = (node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.FunctionDef))
    text = ast.get_source_segment(source, next(node for node in functions if node.name == name))
    assert hashlib.sha256(text.encode()).hexdigest()[:12] == fingerprint, text


@pytest.mark.in_fork
@pytest.mark.parametrize(("device", "asks"), [("cpu", False), ("meta", True)])
def test_an_optimizer_on_the_cpu_does_not_ask_for_gpus(device, asks):
    step_overhead.skip_asking_for_gpus()
    optimizer = torch.optim.Adam([torch.ones(1, device=device, requires_grad=True)])
    with (
        patch("torch.accelerator.current_accelerator", return_value=None) as newer,
        patch("torch.cuda.is_available", return_value=False) as older,
    ):
        optimizer.step()
    assert (newer.called or older.called) == asks
