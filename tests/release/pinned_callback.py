"""Takes the random numbers out of a pinned run's steps, so that releases can be compared."""

from lightning.pytorch import Callback
from torch import nn


class NoDropout(Callback):
    def on_fit_start(self, trainer, module):
        for layer in module.modules():
            if isinstance(layer, nn.Dropout):
                layer.p = 0.0
