"""What a job asks SLURM for, and the machine that it will find."""

from dataclasses import dataclass
from functools import cached_property

from ...common.config.config import Config
from ...common.errors import Refusal
from ...common.planning.cluster import Cluster
from ...common.planning.facts import Facts
from ...common.planning.request import Request

_CPUS_BESIDE_A_GPU = 4


@dataclass(frozen=True)
class Resources:
    """On one node a single task starts the ranks, as on any machine. On several, each is a task."""

    config: Config

    @cached_property
    def _request(self) -> Request:
        return Request.of(self.config, in_memory=False)

    @property
    def _nodes(self) -> int:
        return self.config.slurm.nodes or self._request.num_nodes or 1

    @property
    def _gpus(self) -> int:
        if (given := self.config.slurm.gpus) is not None:
            return int(str(given).rpartition(":")[2])
        wanted = self._request.accelerator in ("cuda", "gpu")
        return wanted * (1 if self._request.strategy == "hogwild" else self._request.devices or 1)

    @property
    def _devices(self) -> int:
        return self._request.devices or self._gpus or 1

    @property
    def _cpus(self) -> int:
        """On each node."""
        return self._devices * (self.config.slurm.cpus or (_CPUS_BESIDE_A_GPU if self._gpus else 1))

    @property
    def _tasks(self) -> int:
        return self._devices if self._nodes > 1 else 1

    def options(self) -> list[str]:
        slurm = self.config.slurm
        values = slurm.model_dump(
            include={"mem", "time", "partition", "account", "qos", "constraint"}
        )
        values |= {"nodes": self._nodes, "ntasks-per-node": self._tasks}
        values |= {"cpus-per-task": self._cpus // self._tasks, "signal": f"TERM@{slurm.grace}"}
        values["gres"] = f"gpu:{slurm.gpus or self._gpus}" if self._gpus else None
        return [f"--{name}={value}" for name, value in values.items() if value is not None]

    def check(self) -> None:
        """Refuse here whatever `plan` would refuse there. That imports the user's code."""
        from ...entries.planner import check_and_plan
        from ...entries.script.planning import plan_script

        slurm = self.config.slurm
        if slurm.time is not None and _seconds(str(slurm.time)) < 2 * slurm.grace + 60:
            raise Refusal(
                f"{self.config.origins.label('slurm.time')} leaves no time to train before the run "
                "must save, so the job would be requeued for ever.",
                "a longer time, or a shorter slurm.grace",
            )
        shape = {"nodes": self._nodes, "processes": self._nodes * self._tasks}
        cluster = Cluster("srun", hosts="first", cpus=self._cpus, gpus=self._gpus, **shape)  # type: ignore[arg-type]
        facts = Facts("linux", self._cpus, self._gpus, cluster=cluster)
        (plan_script if self.config.script else check_and_plan)(self.config, facts)


def _seconds(time: str) -> float:
    """SLURM reads M, M:S, H:M:S, D-H, D-H:M and D-H:M:S. It takes 0 for no limit."""
    days, dash, rest = time.rpartition("-")
    parts = [*map(int, rest.split(":"))]
    units = (3600, 60, 1) if dash or len(parts) == 3 else (60, 1)
    seconds = 86_400 * int(days or 0) + sum(map(int.__mul__, parts, units))
    return seconds or float("inf")
