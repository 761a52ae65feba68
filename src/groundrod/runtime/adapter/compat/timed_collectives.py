"""Tell a profiler when a rank waits for the others, which Lightning's actions don't show."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import wraps
from typing import Any
from unittest.mock import patch

from torch import distributed

from .ddp import CompletingDDP

_COLLECTIVES = (
    "all_gather all_gather_into_tensor all_gather_object all_reduce all_to_all barrier broadcast "
    "broadcast_object_list reduce reduce_scatter_tensor scatter_object_list"
)


def timing_collectives(
    enter: Callable[[str], None], leave: Callable[[str], None], action: str
) -> ExitStack:
    """It lasts until the result is closed. DDP waits for its gradients in `complete`."""

    def timed(stock: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(stock)
        def call(*args: Any, **kwargs: Any) -> Any:
            enter(action)
            try:
                return stock(*args, **kwargs)
            finally:
                leave(action)

        return call

    stack, names = ExitStack(), _COLLECTIVES.split() if distributed.is_available() else []
    for owner, name in ((CompletingDDP, "complete"), *((distributed, it) for it in names)):
        stack.enter_context(patch.object(owner, name, timed(getattr(owner, name))))
    return stack
