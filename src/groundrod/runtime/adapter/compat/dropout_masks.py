"""Give dropout on the CPU a faster way to the very same masks."""

import math
from functools import cache
from typing import Any

import torch
from torch import Tensor

from .patching import replace_cpu_kernel

_BITS = 2**53  # of each draw, which torch reads as a fraction
_FEWEST, _AT_ONCE = 2**14, 2**20  # elements


@cache  # which also keeps the library alive, and so the kernel in place
def draw_masks_as_integers() -> object:
    """Replace torch's CPU kernel for `bernoulli_`, which compares one drawn number at a time.

    A build that draws in another way keeps its own.
    """
    if _outcome(Tensor.bernoulli_) != _outcome(_fill):
        return None
    return replace_cpu_kernel("aten::bernoulli_.float", _bernoulli)


def _bernoulli(stock: Any, mask: Tensor, p: float = 0.5, generator: Any = None) -> Any:
    is_plain = mask.dtype == torch.float32 and mask.is_contiguous() and not mask.requires_grad
    if is_plain and mask.numel() >= _FEWEST and 0 <= p <= 1:
        return _fill(mask, p, generator)
    return stock(mask, p, generator=generator)


def _fill(mask: Tensor, p: float, generator: Any) -> Tensor:
    for part in mask.view(-1).split(_AT_ONCE):
        draws = torch.empty_like(part, dtype=torch.int64).random_(generator=generator)
        torch.lt(draws.bitwise_and_(_BITS - 1), math.ceil(p * _BITS), out=part)
    return mask


def _outcome(fill: Any) -> tuple[list[float], list[int]]:
    generator = torch.Generator().manual_seed(0)
    mask = fill(torch.empty(_FEWEST, dtype=torch.float32, device="cpu"), 0.7, generator=generator)
    return mask.tolist(), generator.get_state().tolist()
