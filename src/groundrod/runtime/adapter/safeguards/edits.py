"""Know which line of the user's has last changed a weight or a learning rate by hand."""

import dis
from collections.abc import Callable, Iterable
from functools import cached_property
from types import CodeType
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ...common.project import short_path
from ...common.user_code import current_place, defined_at, is_foreign_hook
from ..compat.hook_calls import hook_calls

RATES = "the learning rate"
_IN_PLACE = ("__set__", "__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__")


class Edits:
    """It watches the hooks. A step is left at its speed, and its code is searched instead."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer, self._places = trainer, dict[str, str]()
        hook_calls(trainer).add(self._watch, _is_watched)

    def take(self) -> dict[str, str]:
        """Return the lines by what they have changed since the last call."""
        places = self._places.copy()
        self._places.clear()
        return places

    def _watch(self, owner: object, name: str, call: Callable[[], Any]) -> Any:
        rates, hook = _rates(self._trainer), getattr(owner, name)
        with _Writes(self._trainer.lightning_module, self._places, hook):
            result = call()
        if _rates(self._trainer) != rates:
            lines = lines_with(getattr(hook, "__code__", None), "lr".__eq__)
            self._places[RATES] = next(iter(lines), None) or _name_of(hook)
        return result


def _is_watched(hook: str) -> bool:
    is_scoring = hook.startswith("on_validation_batch") or hook.endswith("_transfer")
    return (hook.startswith("on_") and not is_scoring) or hook == "configure_gradient_clipping"


def _rates(trainer: Trainer) -> list[Any]:
    return [repr(it.get("lr")) for each in trainer.optimizers for it in each.param_groups]


def _name_of(hook: Any) -> str:
    return defined_at(hook) or str(getattr(hook, "__qualname__", hook))


class _Writes(TorchFunctionMode):
    def __init__(self, module: nn.Module, places: dict[str, str], hook: Any) -> None:
        super().__init__()
        self._module, self._places, self._hook = module, places, hook

    @cached_property
    def _names(self) -> dict[int, str]:
        pairs = ((name, it) for name, w in self._module.named_parameters() for it in (w, w.grad))
        return {_address(it): name for name, it in pairs if it is not None}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        writes = name in _IN_PLACE or (name.endswith("_") and not name.endswith(("__", "grad_")))
        if writes and not torch.compiler.is_compiling():
            first = args[0] if args else kwargs.get("tensor")
            for tensor in first if isinstance(first, list | tuple) else [first]:
                if isinstance(tensor, Tensor) and (weight := self._names.get(_address(tensor))):
                    self._places[weight] = current_place() or _name_of(self._hook)
        return func(*args, **kwargs)


def _address(tensor: Tensor) -> int:
    try:
        return tensor.untyped_storage().data_ptr() or id(tensor)
    except (RuntimeError, ValueError):  # it is sparse or lazy
        return id(tensor)


def lines_with(code: CodeType | None, matches: Callable[[str], bool]) -> list[str]:
    """Return the lines of a function that hold a name or a text which `matches`."""
    steps = dis.get_instructions(code) if code else ()
    found = (it for it in steps if isinstance(it.argval, str) and matches(it.argval))
    lines = {it.positions.lineno: None for it in found if it.positions}
    return [f"{short_path(code.co_filename)}:{line}" for line in lines] if code else []


def in_a_step(module: LightningModule, weight: str) -> tuple[str, str]:
    """Return the cause and the fix for a weight that no hook has changed."""
    path, _, name = weight.rpartition(".")
    layer, step = module.get_submodule(path), module.training_step
    if getattr(layer, "max_norm", None):
        cause = f"{path} has max_norm, so each batch edits the rows that it looks up."
        return cause, "no max_norm, and the same limit on all rows in on_train_batch_end"
    if raw := _lines_in([step], "backward".__eq__):
        cause = f"{raw[0]} calls backward() itself, so the ranks don't share their gradients."
        return cause, "self.manual_backward(loss)"
    own = [
        it for each in (layer, module) for kind in type(each).__mro__ for it in vars(kind).values()
    ]
    running = [it for it in own if getattr(it, "__name__", "__")[:2] not in ("__", "on")]
    edits = _lines_in(running, lambda it: it == "data" or (it[-1:] == "_" != it[-2:-1]))
    named = [it for it in edits if it in _lines_in(running, name.__eq__)]
    where = next(
        iter(named or _lines_in([step], lambda it: it == "data" or it.endswith("_"))), None
    )
    cause = f"{where or _name_of(step)} changes it in a step, from one rank's own batch."
    return cause, "setting it from rows that all ranks load, in setup() or on_train_start()"


def _lines_in(functions: Iterable[Any], matches: Callable[[str], bool]) -> list[str]:
    foreign = (it for it in functions if is_foreign_hook(it) and defined_at(it))
    return [line for it in foreign for line in lines_with(getattr(it, "__code__", None), matches)]
