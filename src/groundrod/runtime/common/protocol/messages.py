"""Every message that the job and its ranks send to the supervisor.

A `Notice` is sent and forgotten. A `Question[T]` waits for the supervisor's answer, which is a `T`.
"""

from dataclasses import dataclass
from enum import IntEnum
from pathlib import Path
from typing import Any, Generic, Literal, TypeVar

from ..collectives import Wait
from ..config.config import Config
from ..errors import Refusal
from ..planning.plan import Plan
from ..storage.media import Entry
from ..storage.summary import Script

Answer = TypeVar("Answer")


class Notice:
    pass


class Question(Generic[Answer]):
    pass


# Starting


@dataclass(frozen=True)
class Assignment:
    config: Config
    checkpoint: Path | None  # to resume from
    script: Script | None = None  # what earlier launches have recorded of it


@dataclass(frozen=True)
class GetAssignment(Question[Assignment]):
    pass


@dataclass(frozen=True)
class Read(Notice):
    """The user's modules that are imported, and the files and folders of data that were read."""

    modules: dict[str, Path]
    data: list[Path]
    written: list[Path]  # which are outputs, even if they were read first


@dataclass(frozen=True)
class ScriptsFit:
    number: int
    seed: int  # that torch has been given
    global_step: int  # of its Trainer, which may have been fitted before
    additions: list[tuple[int, str]]  # as in `Script`


@dataclass(frozen=True)
class Opened:
    folder: Path
    resumed: bool
    checkpoint: Path | None  # to resume from
    wandb_run: bytes | None  # pickled, so that the other ranks need not import wandb
    environment: dict[str, str]
    training_ended: bool  # in an earlier launch
    last_values: dict[str, float]  # of the metrics from before the checkpoint
    judged: bool = False  # whether a sweep may stop the run early
    over: bool = False  # whether an earlier launch went on from this fit to another
    fit: ScriptsFit | None = None  # rank 0's
    first_ranks: int | None = None  # that shared a step at the run's first launch
    had_mesh: bool = False  # whether the run has been under fsdp2
    supervisor: tuple[str, int] | None = None  # where the other ranks' supervisors reach rank 0's


@dataclass(frozen=True)
class OpenRun(Question[Opened]):
    """Nothing was refused, so make the run's folder and start its W&B run."""

    config: Config  # now with its `_target_` nodes checked
    plan: Plan
    rows: int  # of metrics.csv that a resumed run keeps
    fit: ScriptsFit | None = None  # a script asks again for each


@dataclass(frozen=True)
class Joined(Notice):
    """This rank has met the others that torchrun or srun started."""

    supervisor: tuple[str, int] | None
    plan: Plan
    launchers: list[str]  # the `Cluster.owner` of each rank


@dataclass(frozen=True)
class TaskDescribed(Notice):
    data: Any  # plain JSON values
    class_names: list[str] | None


@dataclass(frozen=True)
class TrainingStarted(Question[None]):
    """From now on a resumed run is no longer refused, and its folder changes."""


# Training

# starting: up to the first batch's end. stepping: from one training batch to the next.
Phase = Literal["starting", "stepping", "between", "ended"]
# What a rank's stack shows it to be busy with.
Activity = Literal["computing", "compiling", "waiting for ranks", "waiting for data"]


@dataclass(frozen=True)
class Orders:
    stop: bool
    send_stack: bool


@dataclass(frozen=True)
class Beat(Question[Orders]):
    """A rank's sign of life."""

    rank: int
    pid: int
    began: float  # of two processes that claim a rank, the later one has taken over
    count: int = 0  # grows as the work advances
    phase: Phase = "starting"
    place: int = 0  # a hash of its stack
    activity: Activity = "computing"
    stack: str = ""  # only on request
    wait: Wait | None = None  # for other ranks
    users_line: str | None = None  # sent with the stack
    scratch: frozenset[str] = frozenset()  # the folders that it would leave if it were killed


@dataclass(frozen=True)
class Bound(Notice):
    """The run's steps depend on the number of devices."""

    reason: str


@dataclass(frozen=True)
class EpochProgress(Notice):
    title: str
    done: int
    total: int | None
    seconds: float
    metrics: dict[str, float]
    finished: bool = False  # an epoch or a validation, which is worth a line
    first_step: int | None = None  # where steps are counted, the one at which `seconds` began


@dataclass(frozen=True)
class MetricsLogged(Notice):
    step: int | None
    metrics: dict[str, float]


@dataclass(frozen=True)
class MediaLogged(Notice):
    entry: Entry


@dataclass(frozen=True)
class Debugging(Question[None]):
    """A debugger has taken hold of a process, or has let it go."""

    pid: int
    holds: bool


@dataclass(frozen=True)
class BestSaved(Notice):
    """best.ckpt holds this value of run.monitor."""

    value: float
    step: int


@dataclass(frozen=True)
class MayGoOn(Question[bool]):
    """Asks whether a trial's metrics so far are good enough. The supervisor asks its sweep."""

    folder: Path


@dataclass(frozen=True)
class Unsaved(Notice):
    """Says whether the rank has done work that no checkpoint holds."""

    rank: int
    unsaved: bool


@dataclass(frozen=True)
class Saving(Question[int]):
    """The answer is the number of rows in metrics.csv, which are on the disk by then."""

    rank: int
    global_step: int


@dataclass(frozen=True)
class Writing(Notice):
    """Rank 0 has begun (1) or ended (-1) a part of a save, in the background."""

    change: int


@dataclass(frozen=True)
class Halted(Notice):
    """The rank has saved after a request to stop, and waits to be ended."""

    rank: int
    terminated: bool  # whether this very rank was sent SIGTERM


@dataclass(frozen=True)
class TrainingEnded(Question[None]):
    global_step: int
    latest: dict[str, float]  # values that the logs may lack, for the run's last line


@dataclass(frozen=True)
class FitReturned(Question[None]):
    """All hooks of training have run, in this launch or in an earlier one."""


@dataclass(frozen=True)
class Warned(Notice):
    """A safeguard has found something that is probably wrong."""

    kind: str
    problem: Refusal
    where: str | None  # the user's `file:line`, or an attribute or a setting
    certain: bool  # it would have stopped the run, but for run.checks


# Testing


@dataclass(frozen=True)
class TestStarted(Notice):
    pass


@dataclass(frozen=True)
class Mistake:
    confidence: float
    label: int
    guess: int
    png: bytes | None


@dataclass(frozen=True)
class Review(Notice):
    """What a classifier confuses, for the report."""

    stage: Literal["test", "validation"]
    class_names: list[str]
    counts: dict[tuple[int, int], int]  # by label and guess
    worst: list[Mistake]


# Ending


class Blame(IntEnum):
    """How near an error is to what went wrong. Of several errors, the nearest is shown."""

    REFUSAL = 0
    CAUSE = 1
    SYMPTOM = 2  # such as a rank that has gone without a word
    RUMOUR = 3  # rank 0's supervisor has ended the run
    ECHO = 4  # what a rank says when another has died


@dataclass(frozen=True)
class Crash:
    """An exception, in short."""

    where: str | None
    problem: str
    fix: str | None
    wanted_gpu: bool  # it was raised because there is no GPU
    step: int | None = None  # of training, as `trainer.global_step` counts it


@dataclass(frozen=True)
class Failed(Question[None]):
    error: Refusal | str
    blame: Blame
    crash: Crash | None = None
    exit_code: int = 1  # a script's own


@dataclass(frozen=True)
class Mismatched(Question[None]):
    """torch has found that this rank's collective is not the one that the others called."""

    rank: int
    line: str


@dataclass(frozen=True)
class Finished(Question[None]):
    pass
