"""The record in summary.json."""

import json
import math
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, ValidationError

from ..errors import Damaged, Refusal
from ..project import short_path
from .atomic_write import write_text

FORMAT_VERSION = 1
_LEFT_OUT_IF_EMPTY = (
    "resumes",
    "data",
    "class_names",
    "secrets",
    "extended_folders",
    "inputs",
    "edited",
    "first_ranks",
    "script",
    "bound",
    "had_mesh",
)

Status = Literal["running", "finished", "interrupted", "failed", "stopped_early"]
# JSON has no NaN or infinity, so they are stored as null.
Metric = Annotated[int | float, BeforeValidator(lambda value: math.nan if value is None else value)]


class GitState(BaseModel):
    commit: str
    dirty: bool


class Best(BaseModel):
    metric: str
    value: float
    step: int  # as in metrics.csv


class Fit(BaseModel):
    """One call of `fit` in a script."""

    seed: int  # that torch had been given by then
    rows: int  # of metrics.csv before it
    first_step: int  # in metrics.csv, where the steps of all fits follow each other
    returned: bool = False


class Script(BaseModel):
    folder: str  # the working folder; relative to the run's, if that lay inside it
    fits: list[Fit] = []
    # Words that make the script use its first output folder again, each with its place.
    additions: list[tuple[int, str]] = []
    outputs: list[str] = []  # files outside the run that it has written, since training began


class Provenance(BaseModel, extra="allow"):
    """What one launch of a run was made from."""

    command: str | None = None
    git: GitState | None = None
    versions: dict[str, str] = {}


class _Format(BaseModel):
    format_version: int


class Summary(Provenance):
    """The inherited fields describe the first launch. Keys that others have added are kept."""

    format_version: int = FORMAT_VERSION
    runtime_version: str | None = None  # of the latest launch; the first release recorded none
    status: Status = "running"
    error: str | None = None
    failed_step: int | None = None  # as the Trainer counts, which for a script is in its last fit
    warnings: list[str] = []
    global_step: int = 0
    metrics: dict[str, Metric] = {}  # the last value of each
    best: Best | None = None  # of run.monitor; the first release recorded none
    resumes: list[Provenance] = []
    config_folder: str = ""  # where the experiment file was, and the user's modules may be
    extended_folders: list[str] = []  # the same for the files that it extended
    launcher: str | None = None  # its agents, which tell torchrun's restart from a new launch
    hash_seed: int | None = None  # the first two releases fixed none
    first_ranks: int | None = None  # that shared a step at the first launch, if that is known
    had_mesh: bool = False  # whether a launch was under fsdp2, so that the module may need one
    default_epochs: bool = False  # whether trainer.max_epochs is only that of base.yaml
    inputs: dict[str, str] = {}  # a digest of each file of code and data that the last launch read
    edited: list[str] = []  # those of them that an earlier launch read with other contents
    code: str | None = None  # the archive with that code
    secrets: list[str] = []  # the keys of config.yaml that have stand-ins
    training_ended: bool = False  # whether on_train_end has run
    bound: str | None = None  # why its steps depend on the number of devices
    wandb_id: str | None = None
    wandb_lead: int = 0  # how many more steps W&B has than metrics.csv has rows
    script: Script | None = None
    data: Any = None  # from the task's describe_data()
    class_names: list[str] | None = None

    @classmethod
    def read(cls, path: Path) -> Self:
        try:
            content = json.loads(path.read_bytes())
            if _Format.model_validate(content).format_version > FORMAT_VERSION:
                raise Refusal(
                    f"{short_path(path.parent)} has a newer format_version than {FORMAT_VERSION}.",
                    "updating this project",
                )
            return cls.model_validate(content)
        except ValidationError as error:
            first = error.errors()[0]
            problem = ": ".join([*map(str, first["loc"][:2]), first["msg"]])
        except (OSError, ValueError) as error:
            problem = repr(error)
        raise Damaged(
            f"{short_path(path)} is damaged: {problem}.",
            "restoring it, or moving it away. The run then opens from its other files",
        )

    @property
    def last_values(self) -> dict[str, float]:
        return {name: value for name, value in self.metrics.items() if name != "epoch"}

    def write(self, path: Path) -> None:
        empty = {name for name in _LEFT_OUT_IF_EMPTY if not getattr(self, name)}
        content = {"format_version": FORMAT_VERSION} | self.model_dump(exclude=empty)
        content["metrics"] = {k: v if math.isfinite(v) else None for k, v in self.metrics.items()}
        write_text(path, json.dumps(content, indent=2) + "\n")
