"""Hold short trials of the user's task, at its real size and on the run's real devices."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from ...common.config.config import Config, as_overrides
from ...common.errors import Refusal
from ...common.planning.plan import SELF_LAUNCHING, Plan
from ...common.storage.stored_run import new_config
from ...supervisor.runner import Runner
from ..check.performer import tell_plan
from ..check.stage import Stage
from ..check.take import Record, Take
from .probe import Measurement, Probe

Settings = Mapping[str, object]

_LEFT_OUT = ("fast_dev_run", "profiler", "default_root_dir", "num_nodes")
_SECONDS_AT_FIRST, _LEAST_SECONDS = 600, 120  # that a trial may go without progress


class Failure(Exception):
    """A trial has given no measurement."""


class Trials:
    def __init__(self, runner: Runner, words: Sequence[str], scratch: Path) -> None:
        """Raises Refusal where `train` would refuse the config."""
        self._runner, self._scratch = runner, scratch
        self._words = [*words, f"run.dir={scratch / 'run'}"]
        self._seconds: float | None = None
        config = self._config({})
        record = self._stage(config).run([partial(tell_plan, config)], Take(on_gpu=True))
        if (plan := record.last(Plan)) is None:
            raise record.refusal or Refusal(_problem(record))
        self.plan = plan

    def measure(self, settings: Settings, probe: Probe, alone: bool = False) -> Measurement:
        """`alone` runs one process, where the run has several."""
        plan, config, began = self.plan, self._config(settings), time.monotonic()
        placed: dict[str, object] = {"accelerator": plan.accelerator}
        ranks, hogwild = 1 if alone else plan.devices, plan.strategy == "hogwild"
        if alone:
            placed |= {"strategy": "single", "devices": 1}
        elif ranks > 1 and not hogwild and plan.strategy.startswith(SELF_LAUNCHING):
            placed["strategy"] = "ddp"  # the same steps, by ranks that the runner can start
        take = Take([probe], ranks, hogwild, on_gpu=plan.accelerator != "cpu", full_size=True)
        record = self._stage(replace(config, trainer=config.trainer | placed)).hold(take)
        if (measurement := record.last(Measurement)) is None:
            raise Failure(_problem(record))
        self._seconds = self._seconds or max(_LEAST_SECONDS, 10 * (time.monotonic() - began))
        return measurement

    def _stage(self, config: Config) -> Stage:
        return Stage(self._runner, config, self._scratch, self._seconds or _SECONDS_AT_FIRST)

    def _config(self, settings: Settings) -> Config:
        """The limits on training stay, because the user's schedules may be sized by them."""
        never = dict.fromkeys(
            ("run.checkpoint_every", "run.checkpoint_steps", "run.validate_steps")
        )
        config = new_config([*self._words, *as_overrides(settings), *as_overrides(never)])
        trainer = {name: it for name, it in config.trainer.items() if name not in _LEFT_OUT}
        trainer["logger"] = trainer.get("logger") is not False
        if trainer.get("limit_val_batches") != 0 and not trainer.get("barebones"):
            trainer["limit_val_batches"] = 2
        return replace(config, trainer=trainer)


def _problem(record: Record) -> str:
    if record.refusal:
        return str(record.refusal)
    if record.crash is None:
        return "training has too few steps to be timed."
    return record.crash.problem + (f" ({record.crash.where})" if record.crash.where else "")
