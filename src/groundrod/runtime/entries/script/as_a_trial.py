"""What a script needs as one of many trials: its parameters, and only its own checkpoints."""

import json
import os
import tempfile
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import Any

import yaml

from ...adapter.compat.spawned import in_each_spawned_process
from ...common import audit_events
from ...common.config.config import Config
from ...common.errors import Refusal
from ...common.project import short_path


def prepare_trial(config: Config) -> None:
    if config.wandb_config:  # as `wandb agent` passes it
        path = Path(_scratch().name, "config.yaml")
        values = {key: {"value": value} for key, value in config.wandb_config.items()}
        path.write_text(yaml.safe_dump(values, sort_keys=False))
        os.environ["WANDB_SWEEP_PARAM_PATH"] = str(path)
    trial = Path(config.run.dir or "").absolute()
    if config.run.dir and (trial.parent / "trials.json").is_file():
        _guard(trial)
        in_each_spawned_process(__name__, partial(_guard, trial))


@cache
def _scratch() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(ignore_cleanup_errors=True)


def _guard(trial: Path) -> None:
    audit_events.hear(("open", "os.rename"), partial(_hear, trial))


def _hear(trial: Path, event: str, arguments: tuple[Any, ...]) -> None:
    """Trials share the working folder, so they keep a list of who has saved which checkpoint."""
    name = arguments[0 if event == "open" else 1]
    if not (isinstance(name, str | os.PathLike) and str(name).endswith(".ckpt")):
        return
    if (path := Path(name).resolve()).is_relative_to(trial.parent.resolve()):
        return
    journal = trial.parent / ".checkpoints"
    if event != "open" or arguments[2] & (os.O_WRONLY | os.O_RDWR):
        with journal.open("a", encoding="utf-8") as file:
            file.write(json.dumps([str(path), trial.name]) + "\n")
    elif path.is_file() and (writer := _writers(journal).get(str(path), trial.name)) != trial.name:
        raise Refusal(
            f"{trial.name} would load {short_path(path)}, which {writer} has saved.",
            "a checkpoint folder of its own for each trial, or loading best_model_path with one "
            "trial at a time",
        )


def _writers(journal: Path) -> dict[str, str]:
    found: dict[str, str] = {}
    for line in journal.read_text(encoding="utf-8").splitlines() if journal.exists() else ():
        with suppress(ValueError):  # a kill may have cut it
            found.update([json.loads(line)])
    return found
