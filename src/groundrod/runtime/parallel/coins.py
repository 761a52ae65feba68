"""Single random numbers that are alike on all ranks."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from .random_streams import seed_of

_DRAWS = {
    *(torch.rand, torch.randn, torch.randint, torch.normal, torch.bernoulli, torch.multinomial),
    *(Tensor.uniform_, Tensor.normal_, Tensor.random_, Tensor.bernoulli_),
    *(Tensor.bernoulli, Tensor.multinomial),
}


class SharedCoins(TorchFunctionMode):
    """Within the block, a draw of one number follows from the identity. Larger ones are as ever."""

    def __init__(self, *identity: int) -> None:
        super().__init__()
        self._identity, self._thrown = identity, 0

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        if func not in _DRAWS or result.numel() != 1 or kwargs.get("generator") is not None:
            return result
        self._thrown += 1
        seed = seed_of(*self._identity, self._thrown)
        return func(
            *args, **kwargs | {"generator": torch.Generator(result.device).manual_seed(seed)}
        )
