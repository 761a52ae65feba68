"""The planner's output: how a run uses the machine."""

import json
import os
from dataclasses import asdict, dataclass, field

from ..project import PACKAGE

# Names that Lightning's registry lacks. `dp` is here to be refused with its reason.
OWN_STRATEGIES = ("auto", "single", "hogwild", "fsdp2", "dp")
SINGLE = ("single", "single_device")
# These start their own workers, so a launcher can't.
SELF_LAUNCHING = (*SINGLE, "hogwild", "ddp_spawn", "ddp_fork", "ddp_notebook")
SHARDED = ("fsdp",)
LAUNCHERS = ("torchrun", "srun", "mpirun", "jsrun", "env")
PLAN_VARIABLE = f"{PACKAGE.upper()}_PLAN"


@dataclass(frozen=True)
class Plan:
    strategy: str
    accelerator: str
    devices: int  # processes per node
    num_nodes: int
    gpu_ids: list[int] | None
    start_method: str | None  # of the ranks: popen, spawn, fork, or one of LAUNCHERS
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
    # The first release's plan.json has none of these.
    sets_workers: bool = True  # false if the user's own DataLoaders decide
    memory_format: str | None = None  # "contiguous" or "channels_last", over the model's own
    batches_per_step: int | None = None  # unless the run is resumed, and keeps its own
    repairs: list[str] = field(default_factory=list)
    safeguards: list[str] = field(default_factory=list)

    @property
    def ranks(self) -> int:
        return self.devices * self.num_nodes

    @property
    def external(self) -> bool:
        """Whether a launcher has started the ranks, so that Lightning must not."""
        return self.start_method in LAUNCHERS

    def to_json(self) -> str:
        return json.dumps(asdict(self), indent=2)

    @classmethod
    def from_json(cls, text: str | bytes) -> "Plan":
        return cls(**json.loads(text))

    def export(self) -> None:
        """Make this the plan of this process and of every process that it starts."""
        os.environ.update(self.environment)
        os.environ[PLAN_VARIABLE] = self.to_json()

    @classmethod
    def current(cls) -> "Plan | None":
        """Return the exported plan, or None outside a run."""
        text = os.environ.get(PLAN_VARIABLE)
        return cls.from_json(text) if text else None

    def describe(self, resumed: bool = False) -> str:
        shown = ["accelerator", "strategy", "devices"]
        shown += ["num_nodes"] if self.num_nodes > 1 else []
        shown += ["start_method", "backend"] if self.start_method else []
        shown += ["batches_per_step"] if self.batches_per_step and not resumed else []
        shown += ["replica_device"] if self.replica_device else []
        shown += ["memory_format"] if self.memory_format else []
        shown += ["threads", "num_workers"]
        shown += ["worker_start_method", "persistent_workers"] if self.num_workers else []
        shown += ["pin_memory"] if self.pin_memory else []
        rows = {name: f"{name}={getattr(self, name)}" for name in shown}
        width = max(map(len, rows.values()))
        lines = [f"  {row:<{width}}  {self.reasons[name]}" for name, row in rows.items()]
        for title, names in (("repairs", self.repairs), ("safeguards", self.safeguards)):
            lines += [f"  {title}: {'; '.join(names)}"] if names else []
        return "\n".join(["plan:", *lines, *(f"note: {warning}" for warning in self.warnings)])
