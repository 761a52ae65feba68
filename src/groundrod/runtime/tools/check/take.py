"""A take is one short run of the user's task. Observers in its ranks tell what they see."""

import pickle
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, TypeVar

from lightning.pytorch import Callback, LightningModule, Trainer

from ...adapter.compat import loop_events
from ...adapter.task import Task
from ...common.config.config import Config
from ...common.errors import Refusal
from ...common.protocol.channel import tell
from ...common.protocol.messages import Crash, Notice, Warned
from .findings import Finding

T = TypeVar("T")


class Observer(Callback, loop_events.LoopListener):
    """A callback with three earlier hooks."""

    trainer: Trainer

    def before_import(self) -> None: ...
    def after_building(self, config: Config, sent: dict[str, Any]) -> None: ...
    def attach(self, trainer: Trainer) -> None: ...

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self.trainer = trainer
        loop_events.listen(trainer, self)

    def __getstate__(self) -> dict[str, Any]:
        """Send nothing along with a dataset that holds the Trainer, and so this callback."""
        return {} if "trainer" in vars(self) else vars(self)

    @property
    def task(self) -> Task:
        return Task.in_trainer(self.trainer)


@dataclass(frozen=True)
class Observed(Notice):
    pickled: bytes  # because the channel itself would send a tensor through shared memory


@dataclass(frozen=True)
class Unchecked:
    what: str


def observe(value: object) -> None:
    tell(Observed(pickle.dumps(value)))


@dataclass(frozen=True)
class Take:
    observers: Sequence[Observer] = ()
    ranks: int = 1
    hogwild: bool = False
    paired: bool = False  # two batches make each step, on two ranks or on one process
    on_gpu: bool = False
    checkpoint: Path | None = None  # to resume from
    tests: bool = False  # whether the test follows
    hash_seed: int | None = None  # another than the command's, which takes a new process
    full_size: bool = False  # as a run would be, until rank 0 says that it has finished


@dataclass
class Record:
    observed: list[object] = field(default_factory=list)
    warnings: list[Warned] = field(default_factory=list)
    crash: Crash | None = None  # what ended the take early, which may be a hang
    refusal: Refusal | None = None  # if that was one, before any batch was trained
    error: Refusal | str | None = None  # the crash in full, as a run would show it
    hung: bool = False
    opened: bool = False  # whether it came as far as its fit

    def all(self, kind: type[T]) -> list[T]:
        return [it for it in self.observed if isinstance(it, kind)]

    def last(self, kind: type[T]) -> T | None:
        return next(reversed(self.all(kind)), None)

    def unchecked(self) -> list[str]:
        return [it.what for it in self.all(Unchecked)]

    def crash_finding(self, fails: str, fix: str) -> Finding | None:
        if (it := self.crash) is None:
            return None
        return Finding("error", it.problem, it.where or "model", it.fix or fix, fails)

    def safeguards(self, fails: str, *kinds: str) -> list[Finding]:
        """Return the safeguards' findings of these kinds, one of each."""
        found: dict[str, Finding] = {}
        for it in (each for each in self.warnings if each.kind.startswith(kinds)):
            problem, fix = it.problem.problem.replace("\n  ", " "), it.problem.fix or ""
            finding = Finding("warning", problem, it.where or "model", fix, fails)
            # A run only warns of repeated rows, as it may be hours old by then.
            certain = it.certain or it.kind.startswith("repeats")
            found.setdefault(it.kind, replace(finding, severity="error") if certain else finding)
        return [*found.values()]

    def ended_like(self, other: "Record") -> bool:
        """Tell whether both takes have ended early, and for the same reason."""
        if not (self.crash and other.crash):
            return False
        kinds = {it.problem.partition(":")[0] for it in (self.crash, other.crash)}
        return self.hung == other.hung and (
            self.hung or (self.crash.where == other.crash.where and len(kinds) == 1)
        )
