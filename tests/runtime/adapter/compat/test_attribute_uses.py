import torch
from torch import nn

from groundrod.runtime.adapter.compat import attribute_uses


class Layer(nn.Module):
    count = 0

    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(()))

    def forward(self):
        self.count += 1
        self.total = self.total + 1


def test_reads_and_writes_are_heard_for_the_block_alone():
    layer, heard = Layer(), []

    def listen(owner, name, frame):
        heard.append((name, frame and frame.f_code.co_name))

    watched = [(layer, "count"), (layer, "total")]
    with attribute_uses.hearing_uses(watched, listen):
        layer()
    layer()
    assert heard == [("count", "forward"), ("count", None), ("total", "forward")]
    assert (layer.count, layer.total, Layer.count, hasattr(Layer, "total")) == (2, 2, 0, False)
