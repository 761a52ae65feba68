"""Your own images, in a folder with a subfolder for each class."""

from .data import ImageFolderData
from .model import ImageClassifier

__all__ = ["ImageClassifier", "ImageFolderData"]
