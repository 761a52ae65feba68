"""Hear of the gathers of torch.distributed that are given a tensor which needs a gradient."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, distributed

from ...common.user_code import current_place

Listener = Callable[[Tensor, str], None]  # it also gets the user's line


@contextmanager
def hearing_gathers(listener: Listener) -> Iterator[None]:
    names = ("all_gather", "all_gather_into_tensor")
    heard = {it: partial(_gather, getattr(distributed, it), listener) for it in names}
    with patch.multiple(distributed, **heard):  # type: ignore[call-overload]
        yield


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _gather(stock: Callable[..., Any], listener: Listener, *args: Any, **kwargs: Any) -> Any:
    for given in (*args, *kwargs.values()) if torch.is_grad_enabled() else ():
        if isinstance(given, Tensor) and given.requires_grad:
            listener(given, current_place() or "training_step")
    return stock(*args, **kwargs)
