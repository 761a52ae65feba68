import inspect
import pickle
from functools import partial

import pytest
from lightning.pytorch import Callback, loops

from groundrod.runtime.adapter.compat.loop_events import LoopListener, end_even_if_done, listen

import tiny


class Diary(Callback, LoopListener):
    def __init__(self):
        self.entries = []
        events = [name for name in vars(LoopListener) if not name.startswith("_")]
        hooks = ["on_train_epoch_start", "on_train_batch_start", "on_train_epoch_end"]
        for name in (
            *events,
            *hooks,
            "on_train_start",
            "on_validation_start",
            "on_validation_epoch_end",
        ):
            setattr(self, name, partial(self.note, name))

    def note(self, name, *arguments):
        self.entries.append(name)
        return arguments[0] if name == "validates" else None


def test_events_come_in_their_order_among_lightnings_hooks(make_trainer):
    trainer = make_trainer(callbacks=[diary := Diary()], limit_train_batches=2)
    listen(trainer, diary)
    trainer.fit(tiny.Line(), tiny.Points())
    batch = "before_batch", "before_fetch", "after_fetch", "on_train_batch_start"
    assert diary.entries == [
        *[
            "before_fit_loop",
            "before_loaders_are_made",
            "before_training_loaders",
            "after_training_loaders",
        ],
        *["on_train_start", "before_first_epoch"],
        *["on_train_epoch_start", "before_epoch", "before_first_batch"],
        *[*batch, "after_batch", "validates"] * 2,
        *["before_validation", "before_validation_loaders"],
        *["on_validation_start", "before_validation_batches"],
        *["after_validation_loader", "after_validation_batches"],
        *["on_validation_epoch_end", "after_validation_hooks", "after_validation"],
        *["after_last_batch", "before_epoch_hooks", "on_train_epoch_end"],
        *["before_monitors", "after_epoch", "before_train_end", "after_train_end"],
    ]


def test_the_replaced_classes_are_the_ones_that_a_trainer_uses(make_trainer):
    fit = make_trainer().fit_loop
    found = [type(loop) for loop in (fit, fit.epoch_loop, fit.epoch_loop.val_loop)]
    assert found == [loops._FitLoop, loops._TrainingEpochLoop, loops._EvaluationLoop]


def test_epoch_loop_has_no_collective_but_the_one_that_is_switched_off():
    loop = loops._TrainingEpochLoop
    rest = inspect.getsource(loop).replace(inspect.getsource(loop._broadcast_sigterm_tensor), "")
    assert "self._broadcast_sigterm_tensor()" in inspect.getsource(loop.advance)
    for collective in ("broadcast", "barrier", "all_reduce", "all_gather"):
        assert f"distributed.{collective}" not in rest


def test_a_method_that_lightning_has_renamed_is_an_error(make_trainer, monkeypatch):
    monkeypatch.delattr(loops._TrainingEpochLoop, "_broadcast_sigterm_tensor")
    with pytest.raises(AttributeError, match="_broadcast_sigterm_tensor"):
        listen(make_trainer(), LoopListener())


class UsersLoop(loops._TrainingEpochLoop):
    pass


def test_a_trainer_with_the_users_loop_still_pickles(make_trainer):
    trainer = make_trainer()
    trainer.fit_loop.epoch_loop = UsersLoop(trainer)
    listen(trainer, LoopListener())
    sent = pickle.loads(pickle.dumps(trainer))
    assert type(sent.fit_loop.epoch_loop) is type(trainer.fit_loop.epoch_loop) is not UsersLoop


def test_only_one_fit_is_ended_although_it_is_done(make_trainer):
    trainer, model = make_trainer(callbacks=[diary := Diary()]), tiny.Line()
    listen(trainer, diary)
    trainer.fit(model, tiny.Points())
    end_even_if_done(trainer)
    for _ in range(2):
        trainer.fit(model, tiny.Points())
    assert diary.entries.count("after_train_end") == 2
