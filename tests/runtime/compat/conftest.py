"""If a test in this folder fails after an upgrade, its file in runtime/compat/ must follow."""

import inspect
import os
import sys

import pytest
from lightning.pytorch import Trainer

from warm import fork


def pytest_pyfunc_call(pyfuncitem):
    """Run each test in a fork. Patches would stay, and after a backward pass no fork can train."""
    if sys.platform != "linux":
        return None
    test = pyfuncitem.obj
    arguments = {name: pyfuncitem.funcargs[name] for name in inspect.signature(test).parameters}
    status = os.waitpid(fork(lambda: test(**arguments) or 0, 1, 2), 0)[1]
    assert status == 0, "its traceback is in the captured output"
    return True


@pytest.fixture
def make_trainer():
    def make(kind=Trainer, **options):
        quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
        quiet |= {"enable_model_summary": False, "num_sanity_val_steps": 0, "max_epochs": 1}
        return kind(accelerator="cpu", **quiet | options)

    return make
