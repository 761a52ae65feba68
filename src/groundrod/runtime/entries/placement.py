"""Turn a plan into a Trainer's arguments, and a config into the adapter's settings."""

import json
from collections.abc import Iterable
from typing import Any

import torch
from lightning.pytorch.callbacks import ProgressBar
from lightning.pytorch.plugins import ClusterEnvironment
from lightning.pytorch.plugins.environments import LightningEnvironment, TorchElasticEnvironment

from ..adapter.helpers.team import Devices
from ..adapter.hogwild.precision import with_replicas_precision
from ..adapter.settings import Settings
from ..common.config.config import Config
from ..common.planning.plan import Plan
from .strategies import strategy_for

ONE_CPU = {"accelerator": "cpu", "devices": 1, "num_nodes": 1, "strategy": "auto"}


def placed(given: dict[str, Any], config: Config, plan: Plan) -> dict[str, Any]:
    """Return the arguments with the plan's devices and strategy in place of their own."""
    strategy = strategy_for(config, plan)
    cluster = TorchElasticEnvironment() if plan.external else LightningEnvironment()
    arguments = _common(given, None if getattr(strategy, "cluster_environment", None) else cluster)
    arguments |= {"num_nodes": plan.num_nodes, "strategy": strategy}
    if plan.strategy != "hogwild":
        return arguments | {
            "accelerator": plan.accelerator,
            "devices": plan.gpu_ids or plan.devices,
        }
    arguments |= {"accelerator": "cpu", "devices": plan.devices}  # they place their own replicas
    on_cpu = plan.accelerator == "cpu"
    return arguments if on_cpu else with_replicas_precision(arguments, plan.accelerator)


def placed_alone(given: dict[str, Any], plan: Plan, local_rank: int = 0) -> dict[str, Any]:
    """Return the arguments for one process, on that rank's device."""
    devices = [plan.gpu_ids[local_rank]] if plan.gpu_ids else [local_rank] if local_rank else 1
    return _common(given, LightningEnvironment()) | {
        "accelerator": plan.accelerator,
        "devices": devices if plan.accelerator == "cuda" else 1,
        "num_nodes": 1,
        "strategy": "auto",
    }


def further_devices(plan: Plan, after: float = 0) -> Devices:
    """Return this machine's devices of the plan, but for the first."""
    if plan.accelerator != "cuda":
        return Devices(
            (torch.device("cpu"),) * (plan.devices - 1) * (plan.accelerator == "cpu"), after
        )
    numbers = plan.gpu_ids or range(min(plan.devices, torch.cuda.device_count()))
    return Devices(tuple(torch.device("cuda", it) for it in dict.fromkeys(numbers))[1:], after)


def _common(given: dict[str, Any], cluster: ClusterEnvironment | None) -> dict[str, Any]:
    # With its own environment, Lightning doesn't hand the launch to a SLURM job around us.
    plugins = listed(given.get("plugins"))
    if cluster and not any(isinstance(it, ClusterEnvironment) for it in plugins):
        plugins.append(cluster)
    arguments = given | {"plugins": plugins, "use_distributed_sampler": False}  # attach splits
    return arguments | ({"enable_progress_bar": False} if _draws_bar(given) else {})


def _draws_bar(given: dict[str, Any]) -> bool:
    own = any(isinstance(it, ProgressBar) for it in listed(given.get("callbacks")))
    return not (own or given.get("barebones") or given.get("enable_progress_bar") is False)


def settings_of(config: Config, plan: Plan, given: dict[str, Any]) -> Settings:
    """`given` are the Trainer's arguments. A script's own don't turn the run's records off."""
    wanted = config.trainer if config.script else given
    return Settings(
        plan,
        config.run,
        config.secrets,
        config.origins,
        _described(config),
        splits_data=given.get("use_distributed_sampler") is not False,
        saves=not wanted.get("barebones") and wanted.get("enable_checkpointing") is not False,
        logs=not given.get("barebones") and wanted.get("logger") is not False,
        draws_bar=_draws_bar(given),
        in_a_script=bool(config.script),
    )


def _described(config: Config) -> str:
    """Return `Position.settings`: two or three values of JSON, one after the other."""
    values = config.stored_values()
    text = json.dumps([values["model"], values["data"], values["callbacks"]])
    text += json.dumps(values["trainer"])
    optimizing = [values.get("optimizer"), values.get("lr_scheduler")]
    return text + (json.dumps(optimizing) if config.optimizer else "")


def listed(value: Any) -> list[Any]:
    items = value if isinstance(value, Iterable) and not isinstance(value, str) else [value]
    return [item for item in items if not isinstance(item, bool | None)]
