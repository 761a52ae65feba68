"""Take FSDP's wrappers off a module again, for which torch has no function."""

from typing import Any

import torch
from lightning.fabric.utilities.init import _materialize_distributed_module
from torch import nn

from .modules import is_sharded, without_wrappers
from .patching import replace

_MARKS = ("_flat_param", "_is_fsdp_managed_module", "_fsdp_use_orig_params")


def unwrap(model: nn.Module, offload: bool) -> None:
    """Give each layer its whole weights, on the CPU. All ranks call this together.

    The wrappers must not be used again: even `.cpu()` would put their shards back.
    """
    from torch.distributed.fsdp import FullyShardedDataParallel as Wrapper

    with Wrapper.summon_full_params(model, writeback=False, offload_to_cpu=offload):
        tables = {it: dict(it._parameters) for it in model.modules()}
        whole = {it: it.detach().to("cpu", copy=True) for it in model.parameters()}
    for wrapper in (it for it in Wrapper.fsdp_modules(model) if it._is_root):
        for name, buffer in wrapper.named_buffers():  # which mixed precision has converted
            dtype = wrapper._buffer_name_to_orig_dtype.get(without_wrappers(name), buffer.dtype)
            buffer.data = buffer.to(dtype)
    for weight, values in whole.items():
        weight.grad, weight.data = None, values
        vars(weight).pop("_fsdp_flattened", None)
    for layer, table in tables.items():
        if isinstance(layer, Wrapper):
            continue
        for name in (*table, *_MARKS):
            vars(layer).pop(name, None)
        layer._parameters = table
        for name, child in layer._modules.items():
            layer._modules[name] = child.module if isinstance(child, Wrapper) else child


def unshard(model: nn.Module) -> dict[nn.Parameter, nn.Parameter]:
    """Undo FSDP2's `fully_shard`, and return each weight's whole one. All ranks call this."""
    from torch.distributed._composable.contract import REGISTRY_KEY, STATE_KEY
    from torch.distributed._composable_state import _module_state_mapping
    from torch.distributed.fsdp import FSDPModule

    for unit in (it for it in model.modules() if isinstance(it, FSDPModule)):
        unit.reshard()
    sharded: list[Any] = [it for it in model.parameters() if is_sharded(it)]
    whole = {it: nn.Parameter(it.detach().full_tensor().cpu(), it.requires_grad) for it in sharded}
    for layer in model.modules():
        layer._parameters.update(
            {k: whole[it] for k, it in layer._parameters.items() if it in whole}
        )
        for hooks in (it for name, it in vars(layer).items() if name.endswith("_hooks")):
            for key, hook in [*hooks.items()]:
                if getattr(hook, "__module__", "").startswith("torch.distributed.fsdp"):
                    del hooks[key]
        for name in (*_MARKS, REGISTRY_KEY, STATE_KEY):
            vars(layer).pop(name, None)
        _module_state_mapping.pop(layer, None)
        if isinstance(layer, FSDPModule):
            layer.__class__ = type(layer).__bases__[-1]
    set_mesh(model, None)  # or `configure_model` could shard it again
    return whole


def set_mesh(model: nn.Module, mesh: object) -> None:
    replace(model, "_device_mesh", mesh)


def materialize(model: nn.Module, device: str) -> None:
    """Give memory to what was built on the meta device, as `ModelParallelStrategy` does."""
    _materialize_distributed_module(model, torch.device(device))
