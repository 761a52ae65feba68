"""Handwritten digits."""

from .data import MNISTData
from .model import Classifier

__all__ = ["Classifier", "MNISTData"]
