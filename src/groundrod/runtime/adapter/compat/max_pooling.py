"""Give max pooling on the CPU a faster way to the very same values and indices."""

import math
from functools import cache
from typing import Any

import torch
from torch import Tensor

from .patching import replace_cpu_kernel

_LANES, _FEWEST_LANES = 32, 8
_WORTH_TURNING = 2**14  # elements


@cache  # which also keeps the library alive, and so the kernel in place
def pool_across_planes() -> object:
    """Replace torch's CPU kernel for `max_pool2d`, below autograd, which sees no difference.

    In the standard layout that kernel compares one number at a time, and in `channels_last` a whole
    vector of channels. So the planes are turned in groups, pooled, and turned back.
    """
    return replace_cpu_kernel("aten::max_pool2d_with_indices", _pool)


def _pool(stock: Any, images: Tensor, *window: Any) -> Any:
    lanes = math.gcd(math.prod(images.shape[:2]), _LANES)
    if lanes < _FEWEST_LANES or not _is_standard(images):
        return stock(images, *window)
    turned = images.view(-1, lanes, *images.shape[2:]).to(memory_format=torch.channels_last)
    pooled = stock(turned, *window)
    return tuple(it.contiguous().view(*images.shape[:2], *it.shape[2:]) for it in pooled)


def _is_standard(images: Tensor) -> bool:
    """With one channel or one pixel, a tensor can be in both layouts. Its result may not be."""
    if images.ndim != 4 or images.dtype != torch.float32 or images.numel() < _WORTH_TURNING:
        return False
    return images.is_contiguous() and not images.is_contiguous(memory_format=torch.channels_last)
