"""Write a starting point into the working folder, as the task `mine`."""

import os
import sys
from importlib import import_module
from pathlib import Path

from groundrod.runtime.tools.scaffold.new_task import write_task


def new(kind):
    os.environ["HF_HUB_OFFLINE"] = "1"
    write_task("mine", Path(), kind)
    import_module("groundrod.tasks").__path__.append(os.path.abspath("src/groundrod/tasks"))  # noqa: PTH100
    import_module("groundrod.tasks.mine")  # once, for all the forks
    sys.argv[1:] = []
    return Path("src/groundrod/tasks/mine.csv")
