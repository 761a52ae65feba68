import pytest
from lightning.pytorch import Callback

from groundrod.runtime.adapter.compat import loop_state
from groundrod.runtime.adapter.compat.loop_events import LoopListener, listen

import tiny


class Diary(Callback, LoopListener):
    def __init__(self):
        self.batches, self.validations = [], []

    def setup(self, trainer, module, stage):
        self.trainer = trainer
        listen(trainer, self)

    def on_train_batch_start(self, trainer, module, batch, index):
        self.batches.append((trainer.current_epoch, index))

    def on_validation_start(self, trainer, module):
        self.validations.append(loop_state.batches_done(trainer))


def fit(make_trainer, diary, **options):
    trainer = make_trainer(callbacks=[diary], limit_train_batches=4, **options)
    trainer.fit(tiny.Line(), tiny.Points())
    return diary


@pytest.mark.parametrize("automatic", [True, False])
def test_global_step_can_be_set(make_trainer, automatic):
    trainer, model = make_trainer(), tiny.Line()
    model.automatic_optimization = automatic
    trainer.strategy.connect(model)
    loop_state.set_global_step(trainer, 7)
    assert trainer.global_step == 7


def test_batches_and_loaders_are_found(make_trainer):
    diary = fit(make_trainer, Diary(), val_check_interval=2)
    assert diary.validations == [(2, False), (4, True)]
    assert loop_state.train_loaders(diary.trainer) == [diary.trainer.train_dataloader]


def test_training_goes_on_in_a_later_epoch_after_its_due_validation(make_trainer):
    class Jump(Diary):
        def before_fit_loop(self):
            loop_state.begin_at_epoch(self.trainer, 2)

        def before_first_batch(self):
            with loop_state.fetching_anew(self.trainer, 2, int):
                assert loop_state.epoch_of_loaders(self.trainer) == 2
            loop_state.continue_at_batch(self.trainer, 2, last=False)
            loop_state.finish_batch(self.trainer)

    diary = fit(make_trainer, Jump(), max_epochs=3, val_check_interval=2)
    assert diary.batches == [(2, 2), (2, 3)]
    assert diary.validations == [(2, False), (4, True)]


def test_validation_can_be_started_within_an_epoch(make_trainer):
    class Eager(Diary):
        def after_batch(self):
            if len(self.batches) == 1:
                loop_state.validate_within_epoch(self.trainer)
                assert self.trainer.training

    assert fit(make_trainer, Eager()).validations == [(1, False), (4, True)]
