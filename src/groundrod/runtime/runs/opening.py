"""Which folder a launch writes, and whether it continues the run that is there."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..config.layers import Config
from ..config.reading import read_file
from ..errors import Refusal
from ..planning.cluster import Cluster
from .folder import RunFolder

_FIXED = {
    "model._target_": "its checkpoint belongs to that class",
    "run.seed": "its weights and data splits came from that seed",
    "run.init_from": "it has weights of its own by now",
    "wandb.project": "it goes on in the same W&B run",
    "wandb.entity": "it goes on in the same W&B run",
}


@dataclass(frozen=True)
class Opening:
    requested: str | None  # the new folder; None names it by the time
    resumed: RunFolder | None = None
    checkpoint: Path | None = None  # None also when a resumed run had not saved yet


def choose(config: Config, cluster: Cluster | None, checkpoint: str | None = None) -> Opening:
    """Locks a run that is to be continued. `checkpoint` names another than last.ckpt."""
    run = config.values["run"]
    requested = run["dir"]
    if cluster and cluster.rank > 0:  # rank 0 decides
        return Opening(None)
    if config.stored:
        if config.origins["run.dir"].where == "command line":
            raise Refusal("a run is resumed in its own folder, so run.dir can't change.")
        return _resume(RunFolder(config.path.parent), config, checkpoint)
    if cluster and not cluster.interactive:
        requested = requested or f"runs/{cluster.job}-{config.path.stem}"
    if requested and Path(requested, "summary.json").expanduser().is_file():
        folder = RunFolder.find(requested)
        owner = folder.read_summary().get("launcher")
        if run["resume"] == "auto" or (cluster and (cluster.restarted or owner == cluster.owner)):
            return _resume(folder, config, None)
        if not run["dir"] and cluster and cluster.job.startswith("slurm"):
            return Opening(None)  # one job may train several times
    return Opening(requested)


def _resume(folder: RunFolder, config: Config, checkpoint: str | None) -> Opening:
    folder.lock()
    stored: Any = read_file(folder.path / "config.yaml").values
    for key, reason in _FIXED.items():
        section, name = key.split(".")
        before = (stored.get(section) or {}).get(name)
        if str(before) != str((config.values[section] or {}).get(name)):
            raise Refusal(
                f"{config.label(key)} can't change from {before!r} when a run goes on: {reason}.",
                "a new run from its weights, with run.init_from",
            )
    if checkpoint:
        return Opening(None, folder, folder.checkpoints / Path(checkpoint).name)
    saved = folder.last_checkpoint.exists() or folder.previous_checkpoint.exists()
    return Opening(None, folder, folder.last_checkpoint if saved else None)
