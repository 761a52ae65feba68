"""The planner's input and output."""

import json
import os
from dataclasses import asdict, dataclass
from typing import Any

from ..project import PACKAGE, python_module, shell_line

# Names that Lightning's registry lacks. `dp` is here to be refused with its reason.
OWN_STRATEGIES = ("auto", "single", "hogwild", "dp")
SINGLE = ("single", "single_device")
# These start their own workers, so torchrun and srun can't.
SELF_LAUNCHING = (*SINGLE, "hogwild", "ddp_spawn", "ddp_fork", "ddp_notebook")
SHARDED = ("fsdp", "deepspeed")
PLAN_VARIABLE = f"{PACKAGE.upper()}_PLAN"


@dataclass(frozen=True)
class Request:
    """What the user asked for. None means `auto`."""

    strategy: str = "auto"
    accelerator: str = "auto"
    devices: int | None = None
    gpu_ids: tuple[int, ...] | None = None
    num_nodes: int | None = None
    num_workers: int | None = None
    threads: int | None = None
    in_memory: bool = False
    start_method: str = "auto"  # of hogwild's workers
    replicas: bool | str = "auto"
    python: tuple[str, ...] = ("python",)  # how to type this interpreter
    arguments: tuple[str, ...] = ("train",)  # the command as typed

    @classmethod
    def of(cls, values: dict[str, Any], arguments: list[str], in_memory: bool) -> "Request":
        """From a config. A sweep asks before the trainer's keys have been validated."""
        trainer = values["trainer"]
        devices = trainer.get("devices", "auto")
        if isinstance(devices, str) and "," in devices:
            devices = [int(index) for index in devices.split(",") if index.strip()]
        gpu_ids = tuple(devices) if isinstance(devices, list) else None
        return cls(
            strategy=str(trainer.get("strategy", "auto")).lower(),
            accelerator=str(trainer.get("accelerator", "auto")).lower(),
            devices=len(gpu_ids) if gpu_ids else _count(devices),
            gpu_ids=gpu_ids,
            num_nodes=trainer.get("num_nodes"),
            num_workers=_count((values["data"] or {}).get("num_workers")),
            threads=_count(values["run"]["threads"]),
            in_memory=in_memory,
            start_method=values["hogwild"]["start_method"],
            replicas=values["hogwild"]["replicas"],
            python=tuple(python_module(PACKAGE)[:1]),
            arguments=tuple(arguments),
        )

    def command(self, **changes: object) -> str:
        """The user's command with some of this request's fields changed."""
        sections = dict.fromkeys(("start_method", "replicas"), "hogwild")
        changed = {f"{sections.get(k, 'trainer')}.{k}": value for k, value in changes.items()}
        kept = [word for word in self.arguments if word.partition("=")[0] not in changed]
        added = [f"{key}={value}" for key, value in changed.items()]
        return shell_line([*self.python, "-m", PACKAGE, *kept, *added])


def _count(value: object) -> int | None:
    return value if isinstance(value, int) and value >= 0 else None


@dataclass(frozen=True)
class Plan:
    strategy: str
    accelerator: str
    devices: int  # processes per node
    num_nodes: int
    gpu_ids: list[int] | None
    start_method: str | None  # of the ranks: popen, spawn, fork, torchrun or srun
    backend: str | None
    threads: int  # per process
    num_workers: int  # per process
    worker_start_method: str
    pin_memory: bool
    persistent_workers: bool
    shared_memory_device: str | None
    replica_device: str | None
    environment: dict[str, str]
    reasons: dict[str, str]
    warnings: list[str]

    @property
    def external(self) -> bool:
        """Whether the ranks were started by something else than Lightning."""
        return self.start_method in ("torchrun", "srun")

    def to_json(self) -> str:
        return json.dumps(asdict(self), indent=2)

    def export(self) -> None:
        """Make this the plan of this process and of every process that it starts."""
        os.environ.update(self.environment)
        os.environ[PLAN_VARIABLE] = self.to_json()

    @classmethod
    def current(cls) -> "Plan | None":
        text = os.environ.get(PLAN_VARIABLE)
        return cls(**json.loads(text)) if text else None

    def describe(self) -> str:
        shown = ["accelerator", "strategy", "devices"]
        shown += ["num_nodes"] if self.num_nodes > 1 else []
        shown += ["start_method", "backend"] if self.start_method else []
        shown += ["replica_device"] if self.replica_device else []
        shown += ["threads", "num_workers"]
        shown += ["worker_start_method", "persistent_workers"] if self.num_workers else []
        shown += ["pin_memory"] if self.pin_memory else []
        rows = {name: f"{name}={getattr(self, name)}" for name in shown}
        width = max(map(len, rows.values()))
        lines = [f"  {row:<{width}}  {self.reasons[name]}" for name, row in rows.items()]
        return "\n".join(["plan:", *lines, *(f"note: {warning}" for warning in self.warnings)])
