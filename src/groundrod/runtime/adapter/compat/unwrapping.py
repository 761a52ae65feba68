"""Take FSDP's wrappers off a module again, for which torch has no function."""

from torch import nn

from .modules import without_wrappers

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
