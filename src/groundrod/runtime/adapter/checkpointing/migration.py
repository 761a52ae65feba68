"""Bring the position in a checkpoint of an earlier release up to date, as it is read.

No other code that resumes a run knows of an earlier release.
"""

from collections.abc import Callable, Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from ...common.storage.run_folder import POSITION
from ...parallel.rounds import HOGWILD, Step
from .position import changed_settings


def migrate(
    checkpoint: dict[str, Any],
    folder: Path,
    last_values: Mapping[str, float],
    as_stored: Callable[[str], str] = str,
) -> None:
    """Change the checkpoint in place. `last_values` are the latest in the run's metrics.csv.

    `as_stored` takes out the secrets that loading has put back, whose quotes would break JSON.
    """
    if POSITION not in checkpoint:
        return
    saved = checkpoint[POSITION]
    position = _unknown_to_first_release(saved, folder) | saved
    if "step" not in position:
        position["step"] = _step_of_a_release(as_stored(saved["settings"]), len(saved["ranks"]))
    unknown = _rank_unknown_to_first_release(checkpoint, last_values)
    position["ranks"] = [unknown | rank for rank in position["ranks"]]
    for rank in position["ranks"]:
        rank.pop("random", None)
        rank["loaders"] = [_with_a_schedule(loader) for loader in rank["loaders"]]
    checkpoint[POSITION] = position


def _unknown_to_first_release(saved: dict[str, Any], folder: Path) -> dict[str, Any]:
    return {
        "stopping": False,
        "validated_at": None,
        "plain": None,
        "frozen": None,
        "pruned": {},
        "callbacks": {},
        "folder": str(folder),
        "extra_epochs": 0,
        "attributes": None,
        "loaded_at": saved["epoch"] + saved["epoch_over"],
        "loaded_with": {},
    }


def _step_of_a_release(described: str, ranks: int) -> dict[str, Any]:
    """In both releases the devices decided it. Whether it is bound shows as the run goes on."""
    settings = {key: it for key, (_, it) in changed_settings("", described).items()}
    given = settings.get("trainer.accumulate_grad_batches", 1)
    strategy = [str(it).lower() for key, it in settings.items() if "trainer.strategy" in key]
    if any("hogwild" in it for it in strategy):
        return asdict(Step(given, ranks, given, HOGWILD))
    return asdict(Step(ranks * given, ranks, given))


def _rank_unknown_to_first_release(
    checkpoint: dict[str, Any], last_values: Mapping[str, float]
) -> dict[str, Any]:
    # Lightning's own part has the states of rank 0's stateful loaders.
    loop = checkpoint.get("loops", {}).get("fit_loop", {}).get("state_dict", {})
    return {
        "callbacks_metrics": {},
        "latest": {name: torch.tensor(value) for name, value in last_values.items()},
        "loaders": [{"own": state} if state else {} for state in loop.get("combined_loader", ())],
        "gradients": {},
    }


def _with_a_schedule(loader: dict[str, Any]) -> dict[str, Any]:
    """The second release's `loader()` kept only the generators of its dataset."""
    if "generators" not in loader:
        return loader
    state = {f".dataset{path}": it for path, it in loader["generators"].items()}
    return {"sampler": {"at_start": state, "now": state, "handed": 0}}
