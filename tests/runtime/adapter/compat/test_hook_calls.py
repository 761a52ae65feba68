import pytest
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.trainer import call

from groundrod.runtime.adapter.compat.hook_calls import forget_hook_calls, hook_calls


class Notes(Callback):
    def __init__(self):
        self.seen = []

    def on_train_epoch_end(self, trainer, module):
        self.seen.append(module._current_fx_name)

    def around(self, owner, name, hook):
        self.seen.append(type(owner).__name__)
        return hook()


@pytest.mark.in_fork
def test_an_onlooker_surrounds_the_users_hooks_alone():
    notes = Notes()
    trainer = Trainer(
        accelerator="cpu", callbacks=[notes], logger=False, enable_checkpointing=False
    )
    trainer.strategy.connect(LightningModule())
    hook_calls(trainer).add(notes.around, "on_train_epoch_end".__eq__)
    for monitors in (False, True):
        call._call_callback_hooks(trainer, "on_train_epoch_end", monitoring_callbacks=monitors)
    call._call_lightning_module_hook(trainer, "on_train_epoch_end")
    forget_hook_calls(trainer)
    call._call_callback_hooks(trainer, "on_train_epoch_end")
    assert notes.seen == ["Notes", "on_train_epoch_end", "on_train_epoch_end"]
