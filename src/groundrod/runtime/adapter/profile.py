"""`trainer.profiler=simple`: where a step's time goes, on one screen."""

import re
import threading
import time
from collections import defaultdict
from contextlib import AbstractContextManager, ExitStack, nullcontext
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.profilers import PassThroughProfiler, Profiler, SimpleProfiler

from ..common.project import RUNTIME
from ..common.protocol.channel import tell
from ..common.protocol.messages import MediaLogged
from ..common.storage.media import Entry, Item
from .compat import loop_events
from .compat.patching import mix_into
from .compat.timed_collectives import timing_collectives
from .compat.trainer import callbacks_of

_HOOKS, _REST, _MOST_NAMED = "other hooks", "the loop itself", 5
_SETTINGS = re.compile(r"\{.*\}")  # in the name of a callback
# Each part with the ends of its actions' names. Any other action belongs to the one around it.
_PARTS = {
    "loading": ("train_dataloader_next", "batch_to_device", "_batch_transfer"),
    "forward": (".training_step",),
    "backward": (".backward",),
    "communication": ("communication",),
    "optimizer": ("optimizer_step", "optimizer_zero_grad", "lr_scheduler_step"),
    "saving": ("save_checkpoint", "saving"),
    "validation": ("validation",),
}


class WithoutOurs(Profiler):
    """It is mixed into the user's profiler."""

    ours: tuple[str, ...] = ()

    def profile(self, action_name: str) -> AbstractContextManager[Any]:  # type: ignore[override]
        return nullcontext() if action_name.startswith(self.ours) else super().profile(action_name)


class StepProfiler(SimpleProfiler):
    """It is mixed into Lightning's. Each moment counts for the innermost part that is under way."""

    device: torch.device | None = None  # while it counts
    table = ""

    def begin(self, device: torch.device) -> None:
        self.device, self.seconds = device, defaultdict[str, float](float)
        self._stack, self._since = [("", _REST)], time.perf_counter()

    def start(self, action_name: str) -> None:
        super().start(action_name)
        self.enter(action_name)

    def stop(self, action_name: str) -> None:
        self.leave(action_name)
        super().stop(action_name)

    def enter(self, action: str) -> None:
        if self._counts:
            outer = self._stack[-1][1]
            part = next((it for it, ends in _PARTS.items() if action.endswith(ends)), outer)
            if "]" in action and part == _REST and not action.startswith("[Strategy]"):
                part = _HOOKS
            is_a_hook = ".on_" in action and "transfer" not in action
            part = outer if outer in ("saving", "validation") else _HOOKS if is_a_hook else part
            self._count(part)
            self._stack.append((action, part))

    def leave(self, action: str) -> None:
        if self._counts and (places := [n for n, it in enumerate(self._stack) if it[0] == action]):
            self._count(self._stack[places[-1] - 1][1])
            del self._stack[places[-1] :]

    @property
    def _counts(self) -> bool:
        return bool(self.device) and threading.current_thread() is threading.main_thread()

    def _count(self, coming: str | None) -> None:
        if (part := self._stack[-1][1]) != coming:
            if self.device and self.device.type == "cuda":
                torch.cuda.current_stream(self.device).synchronize()
            now = time.perf_counter()
            self.seconds[part], self._since = self.seconds[part] + now - self._since, now

    def end(self, steps: int, place: str) -> None:
        self._count(None)
        self.device, whole = None, sum(self.seconds.values())
        lines = [f"profile of {steps} steps{place}:", f"  {'':16}{'ms a step':>10}{'share':>7}"]
        for part in (*_PARTS, _HOOKS, _REST, "in all"):
            seconds = whole if part == "in all" else self.seconds[part]
            lines.append(f"  {part:16}{1000 * seconds / steps:10.2f}{seconds / whole:7.0%}")
        self.table = "\n".join(lines)

    def summary(self) -> str:
        if self.filename:
            return super().summary()
        totals = {name: sum(it) for name, it in self.recorded_durations.items()}
        hooks = [it for it in totals if it.startswith(("[Callback]", "[Lightning"))]
        around = (".optimizer_step", ".backward", "Profiling.setup")
        hooks = [it for it in hooks if not it.endswith(around)]
        slowest = sorted(hooks, key=totals.__getitem__, reverse=True)[:_MOST_NAMED]
        lines = [
            f"  {totals[it]:8.3f} s  {_SETTINGS.sub('', it.partition(']')[2])}" for it in slowest
        ]
        table, self.table = self.table, ""
        return "\n".join([*filter(None, [table]), "slowest hooks:", *lines])


class Profiling(Callback, loop_events.LoopListener):
    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._trainer, profiler = trainer, vars(trainer)["profiler"]
        if isinstance(profiler, PassThroughProfiler):
            return
        if type(profiler) is SimpleProfiler:
            mix_into(profiler, StepProfiler)
        ours = (it for it in callbacks_of(trainer) if type(it).__module__.startswith(RUNTIME))
        names = tuple(f"[Callback]{it.state_key}." for it in ours)
        mix_into(profiler, WithoutOurs, on_top=True).ours = names  # type: ignore[type-abstract]
        if isinstance(profiler, StepProfiler):
            self._profiler, self._timing = profiler, ExitStack()
            loop_events.listen(trainer, self)

    def before_first_epoch(self) -> None:
        self._first, profiler = self._trainer.global_step, self._profiler
        profiler.begin(self._trainer.strategy.root_device)
        self._timing = timing_collectives(profiler.enter, profiler.leave, "communication")

    def before_validation(self) -> None:
        self._profiler.enter("validation")

    def after_validation(self) -> None:
        self._profiler.leave("validation")

    def before_saving(self) -> None:
        self._profiler.enter("saving")

    def after_saving(self) -> None:
        self._profiler.leave("saving")

    def after_train_end(self) -> None:
        self._timing.close()
        trainer = self._trainer
        if steps := trainer.global_step - self._first:
            self._profiler.end(steps, " on rank 0" if trainer.world_size > 1 else "")
        if steps and trainer.is_global_zero:
            tell(MediaLogged(Entry(name="Profile", items=[Item(text=self._profiler.table)])))
