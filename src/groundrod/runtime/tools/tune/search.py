"""Try one setting after another, each on top of those that were kept."""

from collections.abc import Callable
from dataclasses import replace

from ...common.config.config import Config, as_overrides
from ...common.errors import Refusal
from ...common.project import command_line
from . import judging
from .probe import Measurement, Probe
from .trials import Failure, Settings, Trials

_WORTH_WORKERS = 0.08  # of a step, spent on fetching
_WORTH_FUSING, _LITTLE_TO_COMPILE = 0.05, 0.7  # shares of a step on the CPU
_MOST_WORKERS = 8
_NOTICEABLE_SECONDS = 2


class Search:
    def __init__(self, trials: Trials, config: Config, say: Callable[[str], None]) -> None:
        self._trials, self._config, self._say = trials, config, say
        self.kept: dict[str, object] = {}
        self._gain = 1.0
        # Hogwild's losses depend on its workers' timing, so they are compared on one process.
        self._alone = trials.plan.strategy == "hogwild"
        try:
            self.first = self.latest = trials.measure({}, Probe(profiles=True))
            same = trials.measure({}, Probe(), alone=True) if self._alone else self.first
        except Failure as failure:
            problem = f"the task can't be tuned as it is: {failure}"
            raise Refusal(problem, command_line("check", *config.source.arguments[1:])) from None
        self._losses = same.losses
        self._redrawn: list[float] | None = None
        self._fresh: float | None = self.first.seconds  # until a race has used it

    def run(self, cpus: int) -> float:
        """Return the gain of all that was kept. `cpus` is each process's share."""
        run, traits, shares = self._config.run, self.first.traits, self.first.shares
        if self._losses:
            self._try_workers()
            if traits.has_convolutions or run.channels_last:
                self._try("run.channels_last", not run.channels_last)
            if traits.has_fusable_optimizer and shares and shares.optimizer < _WORTH_FUSING:
                self._skip(
                    "run.fused_optimizer", f"the optimizer takes {shares.optimizer:.0%} of a step"
                )
            elif traits.has_fusable_optimizer:
                self._try("run.fused_optimizer", not run.fused_optimizer)
        else:
            self._say("No loss goes backward, so none can be compared. Only threads are tried.")
        now = self.latest.traits.threads
        for threads in sorted({1, max(1, now // 2), cpus} - {now}, reverse=True):
            self._try("run.threads", threads)
        if shares and shares.products > _LITTLE_TO_COMPILE and not run.compile:
            why = f"convolutions and matrix products take {shares.products:.0%} of a step"
            self._skip("run.compile", why)
        elif self._losses:
            self._try("run.compile", not run.compile)
        return self._gain

    def _skip(self, key: str, reason: str) -> None:
        if not self._config.origins.on_command_line(key):
            self._say(f"  {key} is not tried: {reason}.")

    def _try_workers(self) -> None:
        traits = self.first.traits
        if self.first.fetching < _WORTH_WORKERS:
            return
        if traits.fixed_workers:
            self._skip("run.workers", traits.fixed_workers)
            return
        if traits.workers and self._try("run.workers", 0):
            return
        # One worker may only move the wait, where two halve it.
        for workers in (it for it in (1, 2, 4, _MOST_WORKERS) if it > traits.workers):
            faster = self._try("run.workers", workers)
            if self.latest.fetching < _WORTH_WORKERS or not (faster or workers == 1):
                return

    def _try(self, key: str, value: object) -> bool:
        if self._config.origins.on_command_line(key):
            return False
        settings, (word,) = self.kept | {key: value}, as_overrides({key: value})
        try:
            gain, measurement = self._judge(settings)
        except Failure as failure:
            self._say(f"  {word:<28} dropped: {str(failure).splitlines()[0]}")
            return False
        outcome = "kept" if gain.is_real else "no gain beyond the noise"
        if gain.is_real:
            if (later := measurement.start_up - self.latest.start_up) > _NOTICEABLE_SECONDS:
                outcome += f", though the first step takes {later:.0f} s longer"
            self.kept, self.latest = settings, measurement
            self._gain *= gain.ratio
        self._say(f"  {word:<28} {gain.ratio:.2f}x, {outcome}")
        return gain.is_real

    def _judge(self, settings: Settings) -> tuple[judging.Gain, Measurement]:
        measurements = []

        def timed() -> float:
            self._fresh = None
            measurements.append(measurement := self._trials.measure(settings, Probe()))
            if not self._alone:
                self._compare(measurement)
            return measurement.seconds

        gain = judging.race(self._seconds_so_far, timed)
        if self._alone and gain.is_real:
            self._compare(self._trials.measure(settings, Probe(), alone=True))
        # Later trials find the compiler's cache filled, which a run may not.
        return gain, replace(measurements[-1], start_up=measurements[0].start_up)

    def _seconds_so_far(self) -> float:
        fresh, self._fresh = self._fresh, None
        return fresh or self._trials.measure(self.kept, Probe()).seconds

    def _compare(self, measurement: Measurement) -> None:
        apart = judging.distance(self._losses, measurement.losses)
        precision = self._config.trainer.get("precision")
        if not self._losses or apart <= judging.tolerance(self._losses, self._losses, precision):
            return
        if self._redrawn is None:
            self._redrawn = self._trials.measure({}, Probe(other_numbers=True), self._alone).losses
        if apart > (allowed := judging.tolerance(self._losses, self._redrawn, precision)):
            raise Failure(f"the loss differs by {apart:.1%}; {allowed:.1%} is allowed.")
