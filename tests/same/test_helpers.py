"""`eval` and `predict` on several devices give what they give on one."""

import csv
import os
import re
import sys
from pathlib import Path

import pytest
from beside_one import words
from scoring_modules import Tested as Module

from warm import baseline, command, linux

pytestmark = linux


@pytest.fixture(autouse=True)
def trained():
    os.environ["PYTHONPATH"] = os.pathsep.join(sys.path)
    baseline("run", *words(Module, 1))


def scores(*settings):
    output = command("eval", "run", *settings).output
    return dict(re.findall(r"test/(\w+)\W+([-\d.e]+)", output)), output


@pytest.mark.parametrize("late", [False, True])
@pytest.mark.thorough_except("True")
def test_eval_is_shared_until_a_batch_does_more_than_log(late):
    alone, _ = scores(f"model.late={late}")
    helped, output = scores(f"model.late={late}", "trainer.devices=2")
    assert float(alone.pop("helped")) == 0 < float(helped.pop("helped"))
    assert helped == alone
    assert ("because its batches change model.kept" in output) == late


@pytest.mark.thorough
def test_predictions_keep_their_order():
    tables = []
    for devices in (1, 2):
        command("predict", "run", f"trainer.devices={devices}", "--output", f"{devices}.csv")
        tables.append(list(csv.DictReader(Path(f"{devices}.csv").read_text().splitlines())))
    helped = [{row.pop("helped") for row in it} for it in tables]
    assert helped == [{"0"}, {"0", "1"}]
    assert tables[0] == tables[1]
