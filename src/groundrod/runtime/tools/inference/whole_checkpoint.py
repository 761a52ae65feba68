"""`export --format ckpt`: the run's chosen checkpoint as one file, without shards."""

from pathlib import Path

from ...adapter.checkpointing.files import AtomicCheckpointIO
from ...adapter.checkpointing.reading import read_checkpoint
from ...adapter.checkpointing.shards import whole
from ...common.config import trust
from ...common.config.config import Config
from ...common.storage.run_folder import RunFolder
from .restoring import chosen_checkpoint, place_for_an_export


def write_whole(folder: RunFolder, config: Config, name: str | None) -> Path:
    checkpoint = whole(read_checkpoint(chosen_checkpoint(folder, config, name), config.secrets))
    AtomicCheckpointIO(None, config.secrets).save_checkpoint(
        checkpoint, path := place_for_an_export(folder, "model.ckpt")
    )
    trust.remember_file(path)
    return path
