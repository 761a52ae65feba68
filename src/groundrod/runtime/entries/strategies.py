"""Make the strategy that a plan names, with the class and arguments of the config's own node."""

from dataclasses import replace
from typing import Any

from lightning.pytorch.strategies import (
    DDPStrategy,
    DeepSpeedStrategy,
    FSDPStrategy,
    ModelParallelStrategy,
    SingleDeviceStrategy,
    Strategy,
    StrategyRegistry,
    XLAStrategy,
)
from torch.nn.parallel import DistributedDataParallel

from ..adapter.compat import strategy_settings
from ..adapter.compat.patching import mix_into
from ..adapter.ddp_strategy import OneModelStrategy
from ..adapter.fsdp_strategy import ResumableFSDP
from ..adapter.hogwild.strategy import HogwildStrategy
from ..adapter.sharded_strategy import ResumableFSDP2
from ..common.config.config import Config
from ..common.config.signatures import Signature
from ..common.errors import Refusal
from ..common.planning.plan import Plan
from ..common.planning.request import Request
from ..common.processes import COLLECTIVE_TIMEOUT
from .objects.building import build
from .objects.imports import import_target
from .objects.nodes import Node, is_node
from .objects.slots import is_kind

_KEY = "trainer.strategy"
# The planner refuses these by name, and some can't even be built without their own package.
_NAMES = {DeepSpeedStrategy: "deepspeed", XLAStrategy: "xla"}
_DDP_NAMES = {"popen": "ddp", "spawn": "ddp_spawn", "fork": "ddp_fork"}


def with_strategy_node(config: Config, request: Request) -> Request:
    """Put what a strategy node asks for into the planner's terms."""
    if not _has_own_strategy(config):
        return request
    values = config.trainer["strategy"]
    target = import_target(config, Node(_KEY, values).target) if is_node(values) else type(values)
    if name := next((it for kind, it in _NAMES.items() if is_kind(target, (kind,))), None):
        return replace(request, strategy=name)
    strategy, label = _own_strategy(config), config.origins.label(_KEY)
    if isinstance(strategy, SingleDeviceStrategy):
        return _with_devices(replace(request, strategy="single"), [strategy.root_device])
    if isinstance(strategy, ModelParallelStrategy):
        if strategy_settings.splits_tensors(strategy):
            raise Refusal(
                f"{label} would split tensors over ranks that need the same batch, but here each "
                "rank has its own.",
                "tensor_parallel_size=1, with fully_shard() in configure_model",
            )
        return replace(request, strategy="fsdp2", backend=strategy.process_group_backend)
    if not isinstance(strategy, DDPStrategy | FSDPStrategy):
        raise Refusal(
            f"{label}: a run can't launch, save and resume a {type(strategy).__name__}.",
            "a subclass of DDPStrategy, FSDPStrategy or ModelParallelStrategy",
        )
    settings = strategy_settings.read(strategy)
    if isinstance(strategy, HogwildStrategy):
        replicas = bool(strategy.replica_devices) or request.replicas
        request = replace(request, start_method=settings.start_method, replicas=replicas)
        return _with_devices(replace(request, strategy="hogwild"), strategy.replica_devices)
    if isinstance(strategy, FSDPStrategy):
        return replace(request, strategy="fsdp", backend=settings.backend)
    if settings.start_method not in _DDP_NAMES:
        problem = f"{label}: ranks can't start by {settings.start_method}."
        raise Refusal(problem, f"{_KEY}.start_method=spawn")
    wrapper = Signature.of(DistributedDataParallel)
    wrapper.types |= Signature.of(DDPStrategy).types
    wrapper.check_names(config.origins, _KEY, settings.wrapper_options)
    return replace(request, strategy=_DDP_NAMES[settings.start_method], backend=settings.backend)


def strategy_for(config: Config, plan: Plan) -> Strategy | str:
    own = _own_strategy(config) if _has_own_strategy(config) else None
    if plan.start_method is None:
        if own is None or type(own) is SingleDeviceStrategy:
            return "auto"
        return own
    if plan.strategy == "hogwild":
        places = [f"{plan.accelerator}:{i}" for i in plan.gpu_ids or []] or plan.replica_device
        method: Any = "fork" if plan.start_method == "fork" else "spawn"
        planned = HogwildStrategy(places, config.hogwild.optimizer_state, method)
        if not isinstance(own, HogwildStrategy):
            return planned
        own.replica_devices = own.replica_devices or planned.replica_devices
        own.sharing = planned.sharing if own.sharing == "auto" else own.sharing
        return own
    if plan.strategy == "fsdp2":
        own = own or ModelParallelStrategy(tensor_parallel_size=1)
    strategy: Strategy = own or StrategyRegistry.get(plan.strategy)
    strategy_settings.complete(strategy, plan.backend, COLLECTIVE_TIMEOUT)
    if isinstance(strategy, FSDPStrategy):
        return mix_into(strategy, ResumableFSDP)
    if isinstance(strategy, ModelParallelStrategy):
        return mix_into(strategy, ResumableFSDP2)
    if not isinstance(strategy, DDPStrategy):  # one that the user has registered
        return strategy
    return mix_into(strategy, OneModelStrategy).checking(config.run.checks)


def _has_own_strategy(config: Config) -> bool:
    return is_node(given := config.trainer.get("strategy")) or isinstance(given, Strategy)


def _own_strategy(config: Config) -> Strategy:
    """A config's is built anew for each Trainer. A script has built its own."""
    if isinstance(given := config.trainer["strategy"], Strategy):
        return given
    strategy: Strategy = build(config, _KEY, config.trainer["strategy"], Strategy)
    return strategy


def _with_devices(request: Request, devices: list[Any]) -> Request:
    """Take the accelerator from the devices that a strategy was given."""
    if not devices:
        return request
    kind, indices = devices[0].type, tuple(it.index for it in devices if it.index is not None)
    if request.accelerator not in ("auto", kind, *(() if kind == "cpu" else ("gpu",))):
        raise Refusal(
            f"{_KEY} computes on {kind}, but trainer.accelerator is {request.accelerator}.",
            request.command(accelerator="auto"),
        )
    alone = request.strategy == "single" and kind == "cuda" and indices
    return replace(request, accelerator=kind, gpu_ids=indices if alone else request.gpu_ids)
