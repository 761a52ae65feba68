"""Patches that spare each training step work which changes nothing.

They matter only for small models. In the template, `make bench` measures each of them.
"""

from collections.abc import Callable
from functools import cache, lru_cache
from typing import Any

from lightning.pytorch.core import module as core_module
from lightning.pytorch.loops import training_epoch_loop
from lightning.pytorch.profilers import PassThroughProfiler
from lightning.pytorch.trainer import call
from lightning.pytorch.trainer.connectors.logger_connector.result import _ResultMetric
from lightning.pytorch.utilities.signature_utils import is_param_in_hook_signature
from torch import compiler
from torch.optim import Optimizer

from .patching import replace
from .whole_batches import fetch_whole_batches


def remember_step_signature() -> None:
    """Replace `is_param_in_hook_signature` by a cached one.

    Lightning inspects `training_step`'s signature twice a step, and again in each `self.log`.
    """
    remembered = compiler.disable(lru_cache(4)(is_param_in_hook_signature))
    for user in (training_epoch_loop, core_module):
        replace(user, "is_param_in_hook_signature", remembered)


def skip_moving_logged_values() -> None:
    """Replace `_ResultMetric.to` by one that does nothing if the value is on that device.

    Lightning walks all of the object's attributes in each `self.log`.
    """
    move = _ResultMetric.to

    def move_if_elsewhere(result: Any, *args: Any, **kwargs: Any) -> Any:
        there = result.is_tensor and args == (result.value.device,)
        return result if there else move(result, *args, **kwargs)

    replace(_ResultMetric, "to", move_if_elsewhere)


def skip_asking_for_gpus() -> None:
    """Replace the optimizers' check for a CUDA graph, for weights that are on the CPU.

    Until CUDA has started, torch asks the driver for its GPUs anew in each step.
    """
    for name in [it for it in vars(Optimizer) if it.endswith("_graph_capture_health_check")]:
        replace(Optimizer, name, _unless_on_the_cpu(getattr(Optimizer, name)))


def _unless_on_the_cpu(check: Callable[[Optimizer], None]) -> Callable[[Optimizer], None]:
    def checked(optimizer: Optimizer) -> None:
        if not all(it.is_cpu for group in optimizer.param_groups for it in group["params"][:1]):
            check(optimizer)

    return checked


def call_hooks_directly() -> None:
    """Replace Lightning's three hook dispatchers, for a Trainer that has no profiler.

    They name and time about 70 hook calls a step, even when nothing records the times.
    """
    _replace_dispatcher("_call_callback_hooks", lambda it: it.callbacks, with_trainer=True)
    _replace_dispatcher("_call_lightning_module_hook", lambda it: [it.lightning_module])
    _replace_dispatcher("_call_strategy_hook", lambda it: [it.strategy])


def _replace_dispatcher(
    dispatcher: str, owners: Callable[[Any], list[Any]], with_trainer: bool = False
) -> None:
    stock = vars(call)[dispatcher]

    def dispatch(trainer: Any, name: str, *args: Any, **kwargs: Any) -> Any:
        module, result = trainer.lightning_module, None
        special = "monitoring_callbacks" in kwargs or "pl_module" in kwargs or module is None
        if special or type(trainer.profiler) is not PassThroughProfiler:
            return stock(trainer, name, *args, **kwargs)
        args = (trainer, module, *args) if with_trainer else args
        state = vars(module)  # past nn.Module's slow __setattr__
        outer, state["_current_fx_name"] = state["_current_fx_name"], name
        for owner in owners(trainer):
            if callable(hook := getattr(owner, name)):
                result = hook(*args, **kwargs)
        state["_current_fx_name"] = outer
        return result

    replace(call, dispatcher, dispatch)


SPEED_PATCHES = (
    remember_step_signature,
    skip_moving_logged_values,
    skip_asking_for_gpus,
    call_hooks_directly,
    fetch_whole_batches,
)


@cache
def trim_step_overhead() -> None:
    for apply in SPEED_PATCHES:
        apply()
