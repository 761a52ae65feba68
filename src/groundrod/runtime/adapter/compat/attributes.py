"""Tell the attributes that are the user's state from the books that torch and Lightning keep."""

from collections.abc import Callable, Iterator, Mapping, MutableMapping
from functools import cache
from types import MemberDescriptorType
from typing import Any

from lightning.pytorch import LightningDataModule, LightningModule
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torchmetrics import Metric, MetricCollection, SumMetric

from ...common.user_code import defined_at
from .metric_states import mergeable_states


def tables_of(owner: Any) -> Iterator[tuple[Mapping[str, Any], Callable[[str], bool]]]:
    """Yield each dict of attributes, with a test for the names in it that don't count."""
    kind: Any = type(owner)
    if kind.__module__.startswith("torch.distributed."):
        if not issubclass(kind, nn.Module):  # FSDP's own books, with tensors that it has freed
            return
        kind = kind.__bases__[-1] if kind.__bases__[0].__name__ == "FSDPModule" else kind
    if names := _slot_names(kind):
        yield _Slots(owner, names), _none
    if type(table := getattr(owner, "__dict__", None)) is not dict:
        return
    books = _books(kind)
    if issubclass(kind, nn.Module):
        parts = (table.get(it) for it in ("_modules", "_buffers", "_parameters"))
        is_sharded = "_is_fsdp_managed_module" in table or any(
            map(_is_fsdps, (*table.values(), *table["_parameters"].values()))
        )
        yield from ((it, _none) for it in parts if type(it) is dict and it and not is_sharded)
        if is_sharded:  # FSDP swaps its weights in each forward pass
            yield from ((it, _none) for it in (table["_modules"], table["_buffers"]) if it)
            books = books | {*table["_parameters"], *(k for k in table if _is_fsdps(table[k]))}
        hooks = {it: table[it] for it in ("_forward_hooks", "_forward_pre_hooks") if table[it]}
        yield from [(hooks, _none)] if hooks else []
        if kind.__module__.startswith("torch.") or issubclass(kind, MetricCollection):
            return
    if Metric in kind.__mro__:
        books = books | {*mergeable_states(owner)}
    yield table, books.__contains__


@cache
def _slot_names(kind: type) -> tuple[str, ...]:
    """Only those of the user's own classes count."""
    own = (it for it in kind.__mro__ if "__slots__" in vars(it) and defined_at(it))
    return tuple(k for it in own for k, v in vars(it).items() if type(v) is MemberDescriptorType)


class _Slots(MutableMapping[str, Any]):
    def __init__(self, owner: object, names: tuple[str, ...]) -> None:
        self._owner, self._names = owner, names

    def __getitem__(self, name: str) -> Any:
        if name not in self._names or not hasattr(self._owner, name):
            raise KeyError(name)
        return getattr(self._owner, name)

    def __setitem__(self, name: str, value: Any) -> None:
        setattr(self._owner, name, value)

    def __delitem__(self, name: str) -> None:
        delattr(self._owner, name)

    def __iter__(self) -> Iterator[str]:
        return (it for it in self._names if hasattr(self._owner, it))

    def __len__(self) -> int:
        return len([*iter(self)])


@cache
def _books(kind: type) -> frozenset[str]:
    blanks: list[object] = [nn.Module()] if issubclass(kind, nn.Module) else []
    for base in (LightningModule, LightningDataModule):
        blanks += [base()] if issubclass(kind, base) else []
    names = {name for it in blanks for name in vars(it)} - {"_hparams"}
    if Metric in kind.__mro__:
        names |= vars(SumMetric()).keys() - {"sum_value"}
    return frozenset(names)


def _none(name: str) -> bool:
    return False


def _is_fsdps(value: object) -> bool:
    if not issubclass(type(value), Tensor):
        return False
    base = vars(value) | getattr(value._base, "__dict__", {})  # type: ignore[attr-defined]
    return "_fsdp_flattened" in base or "_is_flat_param" in base


def set_on_a_class(kind: type, name: str, value: object) -> None:
    setattr(kind, name, value)


def is_buffer(owner: object, table: object) -> bool:
    return table is getattr(owner, "__dict__", {}).get("_buffers")


def is_saved(module: Any, buffer: str) -> bool:
    return buffer not in module._non_persistent_buffers_set


def holds_data(owner: Any, table: object) -> bool:
    """Tell whether batches may keep something of their own in that table of attributes."""
    if isinstance(table, _Slots):
        return True
    if any(table is vars(owner).get(it) for it in ("_modules", "_parameters")):
        return False
    if type(owner).__module__.startswith("torchmetrics."):  # which merges its own
        return False
    if is_buffer(owner, table):
        return not (isinstance(owner, _BatchNorm) or _is_left_to_the_ranks(owner))
    return isinstance(owner, type) or table is vars(owner)


def _is_left_to_the_ranks(module: object) -> bool:
    return bool(getattr(module, "_ddp_params_and_buffers_to_ignore", None))


def is_weight(tensor: Tensor) -> bool:
    return isinstance(tensor, nn.Parameter)


def version_of(tensor: Tensor) -> int:
    """Return how often torch has edited it in place. An edit of its `data` doesn't count."""
    return 0 if tensor.is_inference() else tensor._version
