"""Hold the five rehearsals. All of them build on a first take, on one process and the CPU."""

from collections.abc import Generator, Iterator
from pathlib import Path

from ...adapter.compat.undone_writes import undo
from ...common.config.config import Config
from ...common.errors import Refusal
from ...entries.machine import gather_facts
from ...supervisor.runner import Runner
from . import accelerator, learning, resuming, sending, two_ranks
from .findings import Verdict
from .set_order import SetWatcher
from .snapshots import Stopper
from .stage import Stage
from .take import Record, Take

_SECONDS_AFTER_A_HANG = 12
_LAST_LINES = 8


def rehearse(
    runner: Runner, config: Config, scratch: Path, seconds: float
) -> Generator[Verdict, None, None]:
    """Yield each verdict as it is reached. Raises Refusal where `train` would refuse the config."""
    try:
        yield from _verdicts(Stage(runner, config, scratch, seconds))
    finally:
        undo(scratch)


def _verdicts(stage: Stage) -> Iterator[Verdict]:
    if stage.config.script:
        import wandb  # noqa: F401  # once, for all takes that are forked
    first = _first_take(stage)
    if first.crash and first.crash.wanted_gpu:
        stage.regulars.append(accelerator.CudaAsHost())
        first = _first_take(stage)
    if first.refusal:
        raise first.refusal
    if stage.config.script and first.crash and not (first.opened or first.hung):
        raise _never_fitted(first, stage.scratch / "log")
    if first.hung:  # the other takes will come to the same place
        stage.seconds = min(stage.seconds, _SECONDS_AFTER_A_HANG)

    yield learning.judge(first)
    on_device, record = accelerator.rehearse(stage, first, gather_facts().gpus > 0)
    yield on_device
    yield sending.rehearse(stage, first, record)
    yield two_ranks.rehearse(stage, first)
    yield resuming.rehearse(stage, first)


def _never_fitted(first: Record, log: Path) -> Refusal:
    """A script that exits has printed why, as argparse does."""
    lines = log.read_text("utf-8", "replace").strip().splitlines()[-_LAST_LINES:]
    if not lines or (first.crash and first.crash.where):
        return Refusal(str(first.error))
    return Refusal("\n  ".join([f"{first.error} It last printed:", *lines]))


def _first_take(stage: Stage) -> Record:
    stopper, sender = Stopper(stage.scratch / "stop.ckpt"), sending.Sender(stage.scratch)
    return stage.hold(Take([learning.Gradients(), stopper, sender, SetWatcher()], tests=True))
