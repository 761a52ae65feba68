"""Handwritten digits."""

from .classic import Classic
from .data import MNISTData
from .model import Classifier

__all__ = ["Classic", "Classifier", "MNISTData"]
