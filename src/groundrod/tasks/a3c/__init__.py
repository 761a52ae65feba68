"""A3C (Mnih et al., 2016) under `hogwild`. Under `ddp` or `single`, the same code is A2C."""

from .agent import A3C
from .data import Environments

__all__ = ["A3C", "Environments"]
