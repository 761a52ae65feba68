"""The runtime's own settings, each with its type, default and description.

The table in docs/config.md is made from these descriptions.
"""

import re
from typing import Annotated, Literal

from pydantic import (
    AfterValidator,
    BaseModel,
    Field,
    JsonValue,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
)

Text = Annotated[str, Field(min_length=1)]
Tag = Annotated[str, Field(min_length=1, max_length=64)]
ProjectName = Annotated[str, Field(pattern=r"^[^/\\#?%:]{1,128}$")]


def _spelled(pattern: str, meaning: str) -> AfterValidator:
    def check(text: str) -> str:
        if not re.fullmatch(pattern, text):
            raise ValueError(meaning)
        return text

    return AfterValidator(check)


Word = Annotated[str, _spelled(r"\S+", "one word")]
Gpus = Annotated[str, _spelled(r"[\w.-]+:[1-9]\d*", "a kind and a count, such as a100:4,")]
Memory = Annotated[str, _spelled(r"\d+([KMGTkmgt][Bb]?)?", "a size, such as 64G,")]
Time = Annotated[str, _spelled(r"(\d+-)?\d+(:\d+){0,2}", "a time, such as 2-12:00:00,")]
CompileMode = Literal["default", "reduce-overhead", "max-autotune"]
Way = Literal["mean", "sum", "max", "min", "first", "own"]
Checks = Literal["stop", "warn", "off"]
Direction = Literal["min", "max"]
Sharing = Literal["auto", "shared", "private"]


class HogwildSettings(BaseModel, frozen=True):
    replicas: Literal["auto"] | bool = Field(
        default="auto",
        description="Whether each worker computes on its own copy of the weights. With `auto` it "
        "does on a GPU, and with `true` on the CPU too.",
    )
    optimizer_state: Sharing = Field(
        default="auto",
        description="Whether the optimizer's state is `shared` by the workers or `private` to "
        "each. `auto` shares it where the optimizer allows that.",
    )
    start_method: Literal["auto", "spawn", "fork"] = Field(
        default="auto",
        description="How workers start: by `fork` or by `spawn`. `auto` forks for a CPU run on "
        "Linux or WSL, and spawns elsewhere.",
    )


class RunSettings(BaseModel, frozen=True):
    dir: Text | None = Field(
        default=None,
        description="The run's folder. Without one, it is `runs/<time>-<config>`.",
    )
    seed: int = Field(
        default=0,
        description="The integer from which all of the run's random numbers come.",
    )
    batches_per_step: PositiveInt | None = Field(
        default=None,
        description="How many of the loader's batches make one optimizer step, over all devices. "
        "Without it, that is the ranks times `accumulate_grad_batches` at the run's first launch.",
    )
    exact_sums: bool = Field(
        default=False,
        description="Whether ranks add up gradients in the order of their batches. That is slower, "
        "and gives the weights of one process bit for bit.",
    )
    combine: Way | dict[str, Way] | None = Field(
        default=None,
        description="How the ranks combine a buffer or an attribute that each batch both reads and "
        "changes: `mean`, `sum`, `max`, `min`, `first` or `own`. A mapping gives that by its name.",
    )
    split_validation: bool = Field(
        default=True,
        description="Whether the ranks share validation's batches where that is seen to be safe.",
    )
    monitor: Text | None = Field(
        default=None,
        description="The metric that picks `best.ckpt`. Without one, there is no such file.",
    )
    mode: Direction = Field(
        default="min",
        description="Whether the `min` or the `max` of that metric is best.",
    )
    threads: Literal["auto"] | PositiveInt = Field(
        default="auto",
        description="The number of compute threads in each process.",
    )
    cpus: Literal["auto"] | PositiveInt = Field(
        default="auto",
        description="The most CPUs that the plan may use.",
    )
    workers: Literal["keep", "auto"] | NonNegativeInt = Field(
        default="keep",
        description="The workers of every DataLoader, your plain ones too, in each process: a "
        "number, or `auto` for the plan's choice. `keep` leaves each loader its own.",
    )
    channels_last: bool = Field(
        default=False,
        description="Whether convolutions train in the `channels_last` memory format.",
    )
    fused_optimizer: bool = Field(
        default=False,
        description="Whether torch's Adam, AdamW and SGD step with their fused kernels.",
    )
    matmul_precision: Literal["highest", "high", "medium"] | None = Field(
        default=None,
        description="The precision of float32 matrix products: `highest`, `high` or `medium`. The "
        "lower two are faster on recent GPUs, and change results. `null` leaves it to your code.",
    )
    tensorboard: bool = Field(
        default=False,
        description="Whether metrics also go to `tensorboard/` in the run's folder.",
    )
    compile: CompileMode | bool = Field(
        default=False,
        description="Whether `training_step` is compiled. Give `true`, or a mode of "
        "`torch.compile`: `default`, `reduce-overhead` or `max-autotune`.",
    )
    resume: Literal["never", "auto"] = Field(
        default="never",
        description="With `auto`, `train` continues the run in `run.dir` or at `run.remote`, if "
        "there is one.",
    )
    remote: Text | None = Field(
        default=None,
        description="An fsspec URL, such as `s3://bucket/first`, that keeps a copy of the run.",
    )
    init_from: Text | None = Field(
        default=None,
        description="A run, a checkpoint or a safetensors file whose weights this run starts from.",
    )
    init_parts: dict[str, JsonValue] | None = Field(
        default=None,
        description="Which parts get those weights: `{encoder: backbone}` fills this module's "
        "`encoder` from that `backbone`. `.` is the whole, and `null` leaves a part out.",
    )
    checkpoint_every: PositiveFloat | None = Field(
        default=300,
        description="The seconds between two saves of `last.ckpt` within an epoch. `null` turns "
        "this timer off.",
    )
    checkpoint_steps: PositiveInt | None = Field(
        default=None,
        description="The optimizer steps between two saves of `last.ckpt`, beside that timer.",
    )
    validate_steps: PositiveInt | None = Field(
        default=None,
        description="The optimizer steps between two validations, in place of the Trainer's "
        "`val_check_interval` and `check_val_every_n_epoch`.",
    )
    stall_timeout: PositiveFloat | None = Field(
        default=600,
        description="The seconds without progress after which the run is ended. With `null` it "
        "never is.",
    )
    checks: Checks = Field(
        default="stop",
        description="What the safeguards do when they find an error: `stop` the run or only "
        "`warn`. `off` turns them off, with their warnings. Repairs stay on.",
    )


class SlurmSettings(BaseModel, frozen=True):
    nodes: PositiveInt | None = Field(
        default=None,
        description="The nodes of a job that `submit` sends. Without it, `trainer.num_nodes`.",
    )
    gpus: Gpus | NonNegativeInt | None = Field(
        default=None,
        description="The GPUs on each node, such as `4` or `a100:4`. Without it, there is one for "
        "each device if `trainer.accelerator` asks for GPUs, and else none.",
    )
    cpus: PositiveInt | None = Field(
        default=None,
        description="The CPUs for each device. Without it, there are 4 beside a GPU, and else 1.",
    )
    mem: Memory | PositiveInt | None = Field(
        default=None,
        description="The memory on each node, such as `64G`.",
    )
    time: Time | PositiveInt | None = Field(
        default=None,
        description="The time limit, such as `2-00:00:00` or a number of minutes. At the limit the "
        "job saves and is requeued.",
    )
    grace: PositiveInt = Field(
        default=60,
        description="The seconds before that limit at which the run is told to save.",
    )
    partition: Word | None = Field(default=None, description="SLURM's partition.")
    account: Word | None = Field(default=None, description="SLURM's account.")
    qos: Word | None = Field(default=None, description="SLURM's quality of service.")
    constraint: Word | None = Field(default=None, description="The features that nodes must have.")


class WandbSettings(BaseModel, frozen=True):
    mode: Literal["auto", "online", "offline", "disabled", "dryrun"] = Field(
        default="auto",
        description="`online`, `offline` (which W&B also calls `dryrun`) or `disabled`. `auto` is "
        "online if you are logged in and the server answers, and offline otherwise.",
    )
    project: ProjectName | None = Field(
        default=None,
        description="The W&B project. `configs/base.yaml` sets it.",
    )
    entity: str | None = Field(
        default=None,
        description="The W&B team. Without one, W&B uses your default.",
    )
    name: str | None = Field(
        default=None,
        description="The run's name in W&B. Without one, it is the folder's name.",
    )
    group: str | None = Field(
        default=None,
        description="The W&B group. A sweep sets it for its trials.",
    )
    tags: list[Tag] | str = Field(
        default=[],
        description="The run's tags in W&B, as a list or as one text with commas.",
    )
    log_model: bool = Field(
        default=False,
        description="Whether W&B keeps `best.ckpt`, or else `last.ckpt`, as an artifact.",
    )


SETTINGS: dict[str, type[BaseModel]] = {
    "hogwild": HogwildSettings,
    "run": RunSettings,
    "slurm": SlurmSettings,
    "wandb": WandbSettings,
}
