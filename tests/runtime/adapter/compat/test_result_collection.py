from unittest.mock import patch

import pytest
import torch
from lightning.pytorch import Callback
from lightning.pytorch.loggers import CSVLogger
from torchmetrics import SumMetric

from groundrod.runtime.adapter.compat.loop_events import LoopListener, listen
from groundrod.runtime.adapter.compat.result_collection import pool_results

import tiny


class Logs(tiny.Line):
    def __init__(self):
        super().__init__()
        self.total = SumMetric()

    def training_step(self, batch, batch_idx):
        self.log("index", float(batch_idx), on_epoch=True, batch_size=8)
        return self.loss(batch)

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        self.total.update(1.0)
        self.log("size", float(len(batch["x"])), batch_size=len(batch["x"]), prog_bar=True)
        self.log("total", self.total)


class Replacer(Callback, LoopListener):
    """Keeps what was logged, and publishes -1 for the validation's sizes."""

    def setup(self, trainer, module, stage):
        self.trainer = trainer
        self.training, self.validation = pool_results(trainer)
        listen(trainer, self)

    def on_train_batch_end(self, *arguments):
        self.training.tick()

    def after_last_batch(self):
        self.of_step, self.of_epoch = (self.training.own_values(step) for step in (True, False))

    def after_validation_loader(self):
        self.validated = {each.names[1]: each for each in self.validation.own_values(False)}
        for name, logged in self.validated.items():
            if name.startswith("size"):
                self.validation.publish(self.trainer, logged, torch.tensor(-1.0), on_step=False)
            elif logged.loader is None:
                self.total = self.validation.compute(logged, self.trainer.lightning_module.total)


def test_own_values_are_described_with_their_rows(make_trainer):
    replacer = Replacer()
    make_trainer(callbacks=[replacer], limit_train_batches=4).fit(Logs(), tiny.Points())
    (step,), (epoch,) = replacer.of_step, replacer.of_epoch
    assert (step.names, step.value, step.age) == (("index", "index_step"), 3, 1)
    assert (epoch.names[1], epoch.value, epoch.rows) == ("index_epoch", 1.5, 32)
    assert (epoch.hook, epoch.reduce) == ("training_step", "mean")
    size, total = replacer.validated["size"], replacer.validated["total"]
    assert (size.value, size.rows) == (pytest.approx((64 + 64 + 25) / 21), 21)
    assert (size.metric, total.metric, replacer.total) == (None, "total", 3)


@pytest.mark.parametrize("names", [["size"], ["size/dataloader_idx_0", "size/dataloader_idx_1"]])
def test_published_value_reaches_callbacks_the_logger_and_the_bar(make_trainer, names):
    logger, data = CSVLogger("."), tiny.Points()
    trainer = make_trainer(callbacks=[Replacer()], logger=logger, limit_train_batches=1)
    with patch.object(logger, "log_metrics") as log_metrics:
        trainer.fit(Logs(), data.train_dataloader(), [data.val_dataloader() for _ in names])
    for name in names:
        written = [call.kwargs["metrics"].get(name) for call in log_metrics.call_args_list]
        assert [value for value in written if value is not None] == [-1]
        assert trainer.callback_metrics[name] == trainer.progress_bar_metrics[name] == -1
