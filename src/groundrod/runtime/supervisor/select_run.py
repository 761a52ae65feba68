"""Decide which folder a launch writes, and whether it continues the run that is there."""

from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from ..common import hash_seed
from ..common.config.config import Config
from ..common.config.stored_file import read_whole
from ..common.errors import Damaged, Refusal
from ..common.planning.cluster import Cluster
from ..common.project import short_path
from ..common.storage.remote.store import local_name
from ..common.storage.run_folder import RunFolder
from ..common.storage.summary import Script

_FIXED = {
    "model._target_": "its checkpoint belongs to that class",
    "script.command": "its checkpoint belongs to that command",
    "run.seed": "its weights and data splits came from that seed",
    "run.init_from": "it has weights of its own by now",
    "run.init_parts": "it has weights of its own by now",
    "wandb.project": "it goes on in the same W&B run",
    "wandb.entity": "it goes on in the same W&B run",
}


@dataclass(frozen=True)
class Selection:
    requested: str | None = None  # the new folder; None names it by the time
    resumed: RunFolder | None = None
    checkpoint: Path | None = None  # None also when a resumed run had not saved yet
    hash_seed: int = field(default_factory=hash_seed.for_run)
    script: Script | None = None


def folder_named_by(config: Config, cluster: Cluster | None) -> str | None:
    """Return None for a new folder that is named by the time."""
    if config.source.stored:
        return str(config.source.path.parent)
    if config.run.dir or config.run.remote:
        return config.run.dir or local_name(config.run.remote or "")
    is_a_job = cluster and not cluster.interactive
    return f"runs/{cluster.job}-{config.source.path.stem}" if cluster and is_a_job else None


def select_run(config: Config, cluster: Cluster | None, checkpoint: str | None) -> Selection:
    """Choose the run, and lock it if it exists. `checkpoint` names another than last.ckpt."""
    requested = folder_named_by(config, cluster)
    if cluster and cluster.rank > 0:  # rank 0 decides
        with suppress(Refusal):
            folder = RunFolder(Path(requested or "").expanduser())
            return Selection(hash_seed=_hash_seed(folder), script=folder.read_summary().script)
        return Selection()
    if config.source.stored:
        if config.origins.on_command_line("run.dir"):
            raise Refusal("a run is resumed in its own folder, so run.dir can't change.")
        return _resume(RunFolder(config.source.path.parent).at_latest_fit(), config, checkpoint)
    if requested and RunFolder(Path(requested).expanduser()).holds_a_run():
        folder = RunFolder.find(requested)
        restarted = cluster and cluster.continues(folder.read_summary().launcher)
        if config.run.resume == "auto" or restarted:
            return _resume(folder, config, None)
        if (
            not (config.run.dir or config.run.remote)
            and cluster
            and cluster.job.startswith("slurm")
        ):
            return Selection()  # one SLURM job may train several times
    return Selection(requested)


def _resume(folder: RunFolder, config: Config, checkpoint: str | None) -> Selection:
    folder.lock()
    stored = current = config.file_values() if config.script else config.to_dict()
    with suppress(Damaged):  # then this is `train`, and its config replaces that file
        stored = read_whole(folder.config).values
    for key, reason in _FIXED.items():
        section, name = key.split(".")
        before = (stored.get(section) or {}).get(name)
        if str(before) != str(current.get(section, {}).get(name)):
            label = config.origins.label(key)
            raise Refusal(
                f"{label} can't change from {before!r} when a run goes on: {reason}.",
                "a new run from its weights, with run.init_from",
            )
    saved = folder.last_checkpoint.exists() or folder.previous_checkpoint.exists()
    start = _named(folder, checkpoint) if checkpoint else folder.last_checkpoint if saved else None
    return Selection(None, folder, start, _hash_seed(folder), folder.read_summary().script)


def _hash_seed(folder: RunFolder) -> int:
    return hash_seed.for_run(folder.read_summary().hash_seed)


def _named(folder: RunFolder, name: str) -> Path:
    path = folder.checkpoint_named(name)
    inside = (it.resolve() for it in (folder.path, folder.checkpoints))
    if not any(map(path.parent.resolve().is_relative_to, inside)):
        raise Refusal(
            f"--from {name} lies outside {short_path(folder.path)}, so the run's metrics and "
            "best checkpoint would not belong to it.",
            f"copying it into {short_path(folder.checkpoints)} under a new name if it is this "
            f"run's, or else a new run with run.init_from={name}",
        )
    return path
