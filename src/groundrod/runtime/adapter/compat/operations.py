"""Follow each value that is not finite back to the operation of torch's that made it.

A mask's infinity or a NaN that `where` drops does no harm, so the first of a step need not be the
cause. Each storage therefore keeps where its own values have come from.
"""

import sys
from dataclasses import dataclass, replace
from types import FrameType, TracebackType
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakIdKeyDictionary

_STAGES = {"training_step": "the forward pass", "optimizer_step": "the optimizer's step"}


@dataclass(frozen=True)
class Operation:
    name: str
    value: str  # nan or inf
    stage: str
    trace: TracebackType | None  # in the backward pass, that of the forward operation
    label: Any


def is_finite(tensor: Tensor) -> bool:
    return _bad_value(tensor) is None


def _bad_value(tensor: Tensor) -> str | None:
    if not (tensor.is_floating_point() or tensor.is_complex()):
        return None
    with _disable_current_modes():
        try:
            values = tensor._values() if tensor.is_sparse else tensor.detach()
            return None if values.isfinite().all() else "nan" if values.isnan().any() else "inf"
        except RuntimeError:  # a layout or a type that has no such test
            return None


def _storage(tensor: Tensor) -> object:
    try:
        return (tensor._values() if tensor.is_sparse else tensor).untyped_storage()
    except RuntimeError:
        return tensor


class Origins(TorchDispatchMode):
    """`label` is kept with each operation."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.label: Any = None
        self._origins = WeakIdKeyDictionary()
        self._forward: dict[int, TracebackType | None] = {}  # by autograd's number for its node

    def __exit__(self, *details: Any) -> None:
        self._forward.clear()  # its frames hold their tensors
        super().__exit__(*details)  # type: ignore[no-untyped-call]

    def of(self, tensor: Tensor) -> tuple[Operation, ...]:
        """Return the first operation, and if that gave an infinity, the one that made it a NaN."""
        return tuple(self._origins.get(_storage(tensor), ()))

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, node = kwargs or {}, torch._C._current_autograd_node()
        if node is None and (number := torch.autograd._get_sequence_nr() - 1) not in self._forward:
            self._forward[number] = _stack()[1]
        if func.is_view or "empty" in (name := func.overloadpacket.__name__):
            return func(*args, **kwargs)
        given = [it for it in tree_leaves((args, kwargs)) if isinstance(it, Tensor)]
        known = [origin for it in given if (origin := self.of(it)) and not is_finite(it)]
        result = func(*args, **kwargs)
        schema = func._schema.arguments
        named = dict(zip((it.name for it in schema), args, strict=False)) | kwargs
        changed = [named.get(it.name) for it in schema if it.alias_info and it.alias_info.is_write]
        for tensor in tree_leaves((result, changed)):
            if isinstance(tensor, Tensor) and (value := _bad_value(tensor)):
                origin = max(known, key=lambda it: it[-1].value == "nan", default=())
                if not origin or (value == "nan" and origin[-1].value != "nan"):
                    own = Operation(name, value, *_stack(), self.label)
                    if node is not None:
                        trace = self._forward.get(node._sequence_nr())
                        own = replace(own, name=f"{name} of {node.name()}", trace=trace)
                        own = replace(own, stage="the backward pass")
                    origin = (*origin, own)
                self._origins[_storage(tensor)] = origin
        return result


def _stack() -> tuple[str, TracebackType | None]:
    """Return the part of the step that is under way, and the stack below Lightning's loop."""
    frame: FrameType | None = sys._getframe(2)
    stage, trace = None, None
    while frame and not frame.f_globals.get("__name__", "").endswith("training_epoch_loop"):
        stage = stage or _STAGES.get(frame.f_code.co_name)
        trace = TracebackType(trace, frame, frame.f_lasti, frame.f_lineno)
        frame = frame.f_back
    return stage or "a hook", trace
