"""Which folders of shards the checkpoints of a run still name."""

import shutil
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from ..errors import Refusal
from .plain_values import plain_values
from .run_folder import SHARDS


def shards_of(checkpoint: Path) -> str | None:
    """Return the name of its folder of shards, if it has one."""
    name = plain_values(checkpoint).get(SHARDS)
    return Path(name).name if isinstance(name, str) else None


def unused_shards(folder: Path, without: Collection[Path] = ()) -> list[Path]:
    """Return those that none of the folder's checkpoints names, were it `without` some."""
    home = folder / SHARDS
    if not home.is_dir() or home.is_symlink():
        return []
    used = set()
    for path in (it for it in folder.glob("*.ckpt") if it.is_file() and it not in without):
        with suppress(Refusal):  # a damaged one is of no use with them either
            used.add(shards_of(path))
    return [
        it for it in home.iterdir() if it.name not in used and it.is_dir() and not it.is_symlink()
    ]


def remove_unused_shards(folder: Path) -> None:
    for path in unused_shards(folder):
        shutil.rmtree(path, ignore_errors=True)
