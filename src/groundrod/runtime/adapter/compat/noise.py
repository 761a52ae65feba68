"""Hide the warnings and log lines of Lightning and torch that say nothing new in a run.

They have no category or switch of their own, so they are filtered by their words.
"""

import logging
import os
import warnings
import zlib
from functools import cache
from pathlib import Path
from typing import Any

import lightning
from lightning.fabric.utilities.distributed import _InfiniteBarrier

from ...common.protocol.channel import CHANNEL_VARIABLE
from ...parallel.peers import without_gloos_greeting
from .patching import replace

_SAID, _MOST_SAID = f"{CHANNEL_VARIABLE}_SAID", 2000
_LIGHTNING = str(Path(lightning.__file__).parent)

# Advice on things that the plan has settled.
_SETTLED = (
    r".*It is recommended to use `self.log\(.*sync_dist=True",  # metrics are pooled without it
    ".*is smaller than the logging interval",
    ".*Total length of `list` across ranks is zero",  # a task's way to say "no test set"
    ".*GPU available but not used",
    "The AccumulateGrad node's stream",  # Lightning builds DDP on a side stream on purpose
    ".*The `srun` command is available",
    ".*Checkpoint directory .* exists and is not empty",
    ".*callbacks used to create the checkpoint need to be provided",
    "'set_vital' is deprecated",  # torchdata calls it
    "No complete tensor found",  # for channels_last weights; export checks its result
    r".*`isinstance\(treespec, LeafSpec\)` is deprecated",
)
_FEW_WORKERS = ".*does not have many workers"
# What the run prints in its own words, and advertisements.
_CHATTER = (
    "GPU available",
    "TPU available",
    "\N{ELECTRIC LIGHT BULB} Tip",
    "Initializing distributed",
    "-" * 100,
    "LOCAL_RANK",
    "Loading `train_dataloader` to estimate",
    "Restoring states from",
    "Restored all states",
    "Loaded model weights",
    "`Trainer.fit` stopped: `max_",
)


def quieten(workers_are_planned: bool) -> None:
    for message in (*_SETTLED, _FEW_WORKERS) if workers_are_planned else _SETTLED:
        warnings.filterwarnings("ignore", message)
    _quieten_the_barrier()
    _show_warnings_once()
    logging.getLogger("opentelemetry").setLevel(logging.ERROR)  # wandb shuts it down twice
    for name, logger in logging.root.manager.loggerDict.items():
        if name.startswith("lightning") and isinstance(logger, logging.Logger):
            logger.addFilter(_is_news)


@cache
def _quieten_the_barrier() -> None:
    """Wrap the barrier around `prepare_data`, which makes a gloo group of its own."""
    replace(_InfiniteBarrier, "__enter__", without_gloos_greeting()(_InfiniteBarrier.__enter__))


def _is_news(record: logging.LogRecord) -> bool:
    text = record.getMessage()
    return not text.startswith(_CHATTER) and _is_first(text)


def _is_first(text: str) -> bool:
    """Each of a run's Trainers would give the same notices. Its ranks inherit the list."""
    said, mark = os.environ.get(_SAID, ""), f"{zlib.crc32(text.encode(errors='replace')):08x} "
    if mark not in said and len(said) < _MOST_SAID and CHANNEL_VARIABLE in os.environ:
        os.environ[_SAID] = said + mark
    return mark not in said


@cache
def _show_warnings_once() -> None:
    stock = warnings.showwarning

    def show(message: Warning | str, category: type[Warning], filename: str, *rest: Any) -> None:
        if not filename.startswith(_LIGHTNING) or _is_first(str(message)):
            stock(message, category, filename, *rest)

    replace(warnings, "showwarning", show)
