"""The words that name a user's script: `-- SCRIPT [ARG ...]`, or `-- -m MODULE [ARG ...]`."""

import os
import shutil
import sysconfig
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ..errors import Refusal, UnknownConfig, suggest
from ..frozen_code import is_file
from .origins import Origins
from .sections import SCRIPT, WANDB_CONFIG

_FORM = "-- train.py --lr 0.1, or -- -m my_package.train --lr 0.1"


def script_file(command: Sequence[str]) -> Path:
    """Return the file to run, which may be an installed command. A module gets a made-up one."""
    if command and command[0] == "-m" and command[1:]:
        return Path(f"{command[1]}.py").absolute()
    if not command or command[0].startswith("-"):
        raise Refusal("`--` must be followed by a script, or by -m and a module.", _FORM)
    if is_file(path := os.path.expanduser(command[0])):  # noqa: PTH111
        return Path(path).absolute()
    if installed := shutil.which(command[0], path=sysconfig.get_path("scripts")):
        return Path(installed)
    nearest = suggest(command[0], map(str, Path().glob("*.py")))
    raise UnknownConfig(f"there is no script {command[0]}. {nearest}")


def command_in(sections: Mapping[str, Mapping[str, Any]], origins: Origins) -> tuple[str, ...]:
    """Return the script's words, if the config has any."""
    if not (script := sections[SCRIPT]):
        return ()
    command = script.get("command")
    known = {*script} <= {"command", WANDB_CONFIG} and type(script.get(WANDB_CONFIG, {})) is dict
    if not (known and command and isinstance(command, list)):
        problem = f"{origins.label(SCRIPT)} takes `command`, with a list of words, and a mapping "
        problem += f"as `{WANDB_CONFIG}`."
        raise Refusal(problem, _FORM)
    for name in (it for it in ("model", "data", "optimizer", "lr_scheduler") if sections[it]):
        raise Refusal(
            f"{origins.label(f'{name}.{next(iter(sections[name]))}')}: a script builds its own "
            f"{name}.",
            "the script's own flags, after its name",
        )
    return tuple(origins.items_as_typed(f"{SCRIPT}.command", command))
