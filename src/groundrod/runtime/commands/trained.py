"""The commands that load a run's checkpoint."""

import argparse
import io
import re
import sys
from pathlib import Path

from ..common.errors import Refusal
from ..common.project import short_path
from .stored import open_stored

_SETTING = re.compile(r"(model|data|callbacks|trainer|vars)(\.[\w.-]+)?=")


def replay(options: argparse.Namespace) -> int:
    from ..tools.replay.route import find_route

    folder, config = open_stored(options)
    config.secrets.mask(sys.stdout)
    route = find_route(folder, options.step)

    from ..adapter.compat.versions import require_tried_lightning

    require_tried_lightning()

    from ..tools.replay.command import Replay

    Replay(route, config, options.pdb).run()


def eval_(options: argparse.Namespace) -> int:
    stored = open_stored(options)

    from ..tools.inference.trained_run import TrainedRun

    stored[1].secrets.mask(sys.stdout)
    trained = TrainedRun(*stored, options.checkpoint)
    metrics = trained.evaluate()
    print(f"{short_path(trained.checkpoint)}, on one process:")
    print("\n".join(f"{name}={value:.7g}" for name, value in metrics.items()))
    return 0


def predict(options: argparse.Namespace) -> int:
    words = options.settings
    if flags := [it for it in words if it.startswith("--") and not Path(it).exists()]:
        raise Refusal(f"predict has no option {flags[0]}.")
    if options.batch_size is not None and options.batch_size < 1:
        raise Refusal("--batch-size must be at least 1.")
    given = [it for it in words if _SETTING.match(it) and not Path(it).exists()]
    run, *paths = [it for it in words if it not in given] or ["latest"]
    options.settings = [run, *given]
    stored = open_stored(options)

    from ..tools.inference.trained_run import TrainedRun

    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")
    output = options.output and options.output.expanduser()
    return (
        2
        if TrainedRun(*stored, options.checkpoint).predict(paths, output, options.batch_size)
        else 0
    )


def export(options: argparse.Namespace) -> int:
    stored = open_stored(options)
    if options.format == "ckpt":
        from ..tools.inference.whole_checkpoint import write_whole

        path = write_whole(*stored, options.checkpoint)
        print(f"{short_path(path)} is a whole checkpoint, as stock Lightning's are.")
        return 0

    from ..tools.inference.trained_run import TrainedRun

    stored[1].secrets.mask(sys.stdout)
    print(TrainedRun(*stored, options.checkpoint).export(options.format))
    return 0
