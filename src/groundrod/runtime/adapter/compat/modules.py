"""Patches and private names of modules, tensors and schedulers."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from lightning.pytorch import LightningModule

from ...common.user_code import is_foreign_hook
from .patching import replace

# The dicts in which an nn.Module keeps what users know as its attributes.
MEMBER_TABLES = ("_parameters", "_buffers", "_modules")
# What torch.compile's wrapper adds to the keys of a state_dict.
COMPILED_PREFIX = "_orig_mod."
# What FSDP's wrapper adds to the names of parameters.
_SHARDED_PREFIX = "_fsdp_wrapped_module."
# Where the state_dict of SequentialLR and ChainedScheduler has the states of their parts.
INNER_SCHEDULERS = "_schedulers"


def compile_training_step(module: LightningModule, mode: str | None) -> None:
    """Replace the module's `training_step` by a compiled one, and keep `log` out of it.

    Compiling the module as a whole would change the keys of its checkpoints, and `log` would break
    the graph many times.
    """
    replace(module, "training_step", torch.compile(module.training_step, mode=mode))
    replace(module, "log", torch.compiler.disable(module.log))


def buffers_of(layer: torch.nn.Module) -> dict[str, Any]:
    """Return the layer's own table of buffers, in which they can be replaced."""
    return layer._buffers


def without_wrappers(name: str) -> str:
    """Return a parameter's name as it is in a checkpoint, from its name under FSDP."""
    return name.replace(_SHARDED_PREFIX, "").replace("_checkpoint_wrapped_module.", "")


def is_sharded(tensor: object) -> bool:
    names = {it.__name__ for it in type(tensor).__mro__}  # their modules are slow to import
    return bool(names & {"DTensor", "ShardedTensor"})


def own_part(tensor: torch.Tensor) -> torch.Tensor:
    """Return what this rank holds of a weight."""
    return tensor.to_local() if hasattr(tensor, "to_local") else tensor


def unsharded_parameters(model: torch.nn.Module) -> dict[str, torch.nn.Parameter]:
    plain = ((name, it) for name, it in model.named_parameters() if not is_sharded(it))
    return {name: it for name, it in plain if _SHARDED_PREFIX not in name}


@contextmanager
def keeping_members(module: torch.nn.Module) -> Iterator[None]:
    """Put back the layers, parameters and buffers that the block replaces."""
    tables = [vars(layer)[name] for layer in module.modules() for name in MEMBER_TABLES]
    before = [dict(table) for table in tables]
    yield
    for table, members in zip(tables, before, strict=True):
        table.update(members)


def write_count(tensor: torch.Tensor) -> int:
    """Return autograd's count of in-place writes, which shows a change without a comparison."""
    return tensor._version


def replace_hook(owner: object, name: str, hook: "partial[Any]") -> None:
    """Give one module another hook. Lightning takes a partial for an override, and it pickles."""
    replace(owner, name, hook)


def users_hooks_in(module: torch.nn.Module) -> int:
    """Count those on its layers' passes that are not torch's, Lightning's or ours."""
    tables = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks")
    hooks = (
        it for layer in module.modules() for name in tables for it in vars(layer)[name].values()
    )
    foreign = (getattr(it, "func", it) for it in hooks)
    return sum(
        is_foreign_hook(it) and not str(it.__module__).startswith("torch.") for it in foreign
    )


def has_step_hooks(optimizer: Any) -> bool:
    tables = ("_optimizer_step_pre_hooks", "_optimizer_step_post_hooks")
    return "step" in vars(optimizer) or any(getattr(optimizer, it, True) for it in tables)
