import inspect
from functools import partial

import pytest
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import LambdaCallback, LearningRateFinder
from lightning.pytorch.demos import BoringModel
from lightning.pytorch.tuner import Tuner

from groundrod.runtime import Safeguards
from groundrod.runtime.adapter.compat import users_trainers
from groundrod.runtime.adapter.compat.loggers import drop_hyperparameters
from groundrod.runtime.adapter.progress import Progress

pytestmark = [pytest.mark.in_fork, pytest.mark.filterwarnings("ignore")]
trainer_with = partial(Trainer, accelerator="cpu", max_steps=1, enable_progress_bar=False)


def test_intercepted_fit_keeps_its_signature_and_tells_a_search_from_a_fit():
    signature, seen = inspect.signature(Trainer.fit), []

    def note(stock, trainer, arguments):
        seen.append(([*arguments], users_trainers.is_only_a_search(trainer)))
        stock(**arguments)

    users_trainers.intercept("fit", note)
    (model := BoringModel()).lr = 0.1
    Tuner(trainer_with()).lr_find(model, num_training=2)
    trainer_with(callbacks=[LearningRateFinder(num_training_steps=2)]).fit(model, ckpt_path=None)
    assert inspect.signature(Trainer.fit) == signature
    assert (seen[0][1], seen[1]) == (True, (["model", "ckpt_path"], False))


def test_trainer_for_two_ranks_tests_on_one_process_and_gets_its_strategy_back():
    ranks = []
    spy = LambdaCallback(on_test_start=lambda trainer, _: ranks.append(trainer.world_size))
    trainer, model = trainer_with(strategy="ddp_fork", devices=2, callbacks=[spy]), BoringModel()
    undo = users_trainers.place_anew(trainer, {"accelerator": "cpu", "devices": 1, "max_steps": 9})
    trainer.test(model, verbose=False)
    undo()
    assert (ranks, trainer.world_size, trainer.lightning_module) == ([1], 2, model)


def test_only_what_is_ours_is_taken_out():
    trainer, model = trainer_with(callbacks=[Safeguards()]), BoringModel()
    before, own = [*trainer.callbacks], LambdaCallback()
    with users_trainers.detaching(trainer, [model]):
        trainer.callbacks += [Progress(), Safeguards(), own]
        drop_hyperparameters(trainer.logger)
        model.forward = print
    assert (trainer.callbacks, model.forward) == ([*before, own], print)
    assert "log_hyperparams" not in vars(trainer.logger)
