"""Open the run that a command names."""

import argparse
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from ..common import hash_seed
from ..common.project import forget_folder

if TYPE_CHECKING:
    from ..common.config.config import Config
    from ..common.storage.run_folder import RunFolder


def leave_a_runs_folder() -> None:
    """Call this before any import, since `python -m` looks in the working folder first."""
    if Path("summary.json").is_file() or (
        Path("config.yaml").is_file() and Path(".lock").is_file()
    ):
        forget_folder(Path())


def open_stored(options: argparse.Namespace) -> "tuple[RunFolder, Config]":
    leave_a_runs_folder()
    from ..common.storage.changes import note_of_changes
    from ..common.storage.stored_run import open_run

    folder, config = open_run(options.command, options.settings, options.trust, options.saved_code)
    config.secrets.mask(sys.stderr)
    if options.command != "resume":  # whose supervisor sees to both
        options.restart_with(hash_seed.for_run(folder.read_summary().hash_seed))
        if note := note_of_changes(folder, config, options.command):
            print(note, file=sys.stderr)
    return folder, config
