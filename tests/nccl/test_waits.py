"""A step makes the host wait for the simulated device no more often than under stock Lightning."""

import json
import os
from pathlib import Path

import pytest
from beside_one import words
from lightning.pytorch import Trainer
from wait_counting import Count, Logs

from forking import fork
from warm import command, linux

pytestmark = linux
GPUS = "callbacks.gpus._target_=simulated_gpus.Marker"


@pytest.mark.parametrize("logs", ["plain", "prog_bar", "sync_dist"])
@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.thorough_except("2-plain")
def test_the_host_waits_no_more_than_under_stock(ranks, logs):
    def stock():
        import simulated_gpus

        devices = {"accelerator": "cpu", "devices": ranks, "strategy": "auto"}
        devices |= {"strategy": simulated_gpus.stock_ddp()} if ranks > 1 else {}
        Trainer(**devices, max_epochs=2, log_every_n_steps=10, callbacks=[Count()]).fit(Logs(logs))
        return 0

    assert os.waitpid(fork(stock, 1, 2), 0)[1] == 0
    counted = "callbacks.count._target_=wait_counting.Count", "trainer.log_every_n_steps=10"
    command("train", *words(Logs, ranks, GPUS, f"model.logs={logs}", *counted), "run.dir=ours")
    theirs, ours = (json.loads(Path(it, "waits.json").read_text()) for it in (".", "ours"))
    print(f"stock {sum(theirs.values())}: {theirs}\nours {sum(ours.values())}: {ours}")
    assert 0 < sum(ours.values()) <= sum(theirs.values())
