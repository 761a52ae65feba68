"""What a take of a script needs besides: it runs the user's own lines, with all that they write."""

import os
import sys
import time
from collections.abc import Callable
from functools import partial
from multiprocessing import spawn
from pathlib import Path
from typing import Any

from lightning.pytorch import Trainer

from ...adapter.compat.old_names import alias_old_names
from ...adapter.compat.spawned import in_each_spawned_process
from ...adapter.compat.users_trainers import intercept
from ...adapter.supervised_trainer import SupervisedTrainer
from ...common.config.config import Config
from ...common.protocol.channel import ask
from ...common.protocol.messages import Blame, Crash, Failed
from ...common.user_code import current_place
from ...entries.containment import contain_process
from ...entries.placement import ONE_CPU
from ...entries.script.continuing import expect_saved_config
from .take import Observer

NO_GUARD = (
    "The script has no main guard. Each new process imports it, and so would start to train again."
)


class ScriptContainment(Observer):
    def __init__(self, scratch: Path, run: Path) -> None:
        self._scratch, self._fitting = scratch, run / ".fitting"

    def before_import(self) -> None:
        """As under `ddp`, further ranks start once the first has downloaded and come to its fit."""
        while os.environ.get("RANK", "0") != "0" and not self._fitting.exists():
            time.sleep(0.02)
        _contain(self._scratch)

    def after_building(self, config: Config, sent: dict[str, Any]) -> None:
        self._fitting.touch()

    def attach(self, trainer: Trainer) -> None:
        assert isinstance(trainer, SupervisedTrainer)
        trainer.sends_errors = True  # or the script's handlers would run
        expect_saved_config(trainer)


def _contain(scratch: Path) -> None:
    contain_process(scratch)
    in_each_spawned_process(__name__, partial(_contain_spawned, scratch))


def _contain_spawned(scratch: Path) -> None:
    _contain(scratch)
    here = ONE_CPU | {"plugins": None, "logger": False}
    intercept("__init__", lambda stock, _, own: stock(**own | here))
    intercept("fit", _lacks_a_guard)


def _lacks_a_guard(stock: Callable[..., None], trainer: Trainer, given: dict[str, Any]) -> None:
    fix = 'if __name__ == "__main__": around the lines that train'
    ask(Failed(NO_GUARD, Blame.CAUSE, Crash(current_place(), NO_GUARD, fix, False)))


class Program:
    """The running script, as a process that it spawns is told of it."""

    def __init__(self) -> None:
        main = sys.modules["__main__"]
        self._data = {"sys_path": [*sys.path], "sys_argv": [*sys.argv], "dir": str(Path.cwd())}
        if main.__spec__:
            self._data["init_main_from_name"] = main.__spec__.name
        else:
            self._data["init_main_from_path"] = str(main.__file__)

    def import_as_a_worker(self, scratch: Path) -> None:
        alias_old_names()
        _contain_spawned(scratch)
        spawn.prepare(self._data)
