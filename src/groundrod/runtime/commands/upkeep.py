"""The commands that change the project's own files."""

import argparse

from ..common.errors import Refusal
from ..common.project import checkout, command_line, short_path


def lock(options: argparse.Namespace) -> int:
    from ..common.packages import LOCK_FILE, installed, pins
    from ..common.storage.atomic_write import write_text

    path = checkout("lock") / LOCK_FILE
    mark = "# Written by `make lock`."
    if path.exists() and mark.encode() not in path.read_bytes():
        raise Refusal(f"{short_path(path)} was not written by this command.", "moving it away")
    write_text(path, f"{mark} `make install` keeps to these versions.\n{pins()}")
    print(f"{short_path(path)} pins {len(installed())} packages. Commit it.")
    return 0


def new(options: argparse.Namespace) -> int:
    from ..tools.scaffold.new_task import add_dependencies, write_task

    root = checkout("new")
    for path in write_task(options.name, root, options.kind):
        print(f"wrote {short_path(path)}")
    if needed := add_dependencies(root, options.kind):
        print(needed)
    print(f"To train it: {command_line('train', options.name)}")
    return 0


def update(options: argparse.Namespace) -> int:
    from ..scaffold.update import update_runtime

    print(update_runtime(checkout("update"), options.source, options.force))
    return 0
