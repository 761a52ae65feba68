"""Differential evolution of a simulated likelihood: ranks score, loader workers draw."""

from .data import Choices
from .search import Evolution

__all__ = ["Choices", "Evolution"]
