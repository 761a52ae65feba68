from pathlib import Path

import pytest
import torch
from lightning.pytorch import LightningModule
from torch import nn

from groundrod.runtime.tools.inference.export import write_program
from groundrod.runtime.tools.inference.onnx_export import write_onnx

from warm import linux

pytestmark = [linux, pytest.mark.in_fork]


class Wrapped(LightningModule):
    def __init__(self, *layers):
        super().__init__()
        self.net = nn.Sequential(*layers)

    def forward(self, x):
        return self.net(x)


class Masked(LightningModule):
    def __init__(self):
        super().__init__()
        self.words, self.places = nn.Embedding(9, 4), nn.Parameter(torch.randn(12, 4))

    def forward(self, ids, mask):
        return ((self.words(ids) + self.places[: ids.shape[1]]) * mask[..., None]).cumsum(1)


class Branches(LightningModule):
    def forward(self, x):
        return x + 1 if x.shape[1] % 2 else x * 2


def exported(model, example, kind):
    if kind == "pt2":
        line = write_program(model.eval(), example, Path("m.pt2"))
        return line, torch.export.load("m.pt2").module()
    pytest.importorskip("onnxscript")
    import onnxruntime

    line = write_onnx(model.eval(), example, Path("m.onnx"))
    session = onnxruntime.InferenceSession("m.onnx")

    def call(*inputs):
        feed = {it.name: x.numpy() for it, x in zip(session.get_inputs(), inputs, strict=True)}
        return torch.tensor(session.run(None, feed)[0])

    return line, call


@pytest.mark.parametrize("kind", ["pt2", "onnx"])
@pytest.mark.thorough_except("*pt2*")
def test_a_text_may_be_shorter_than_an_example_at_the_models_limit(kind):
    model, ids, mask = Masked(), torch.randint(9, (5, 12)), torch.ones(5, 12)
    line, call = exported(model, (ids, mask), kind)
    assert line == "It takes the shape [any, any] and [any, any]."
    for length in (1, 4, 12):
        inputs = ids[:, :length].clone(), mask[:, :length].clone()
        torch.testing.assert_close(call(*inputs), model(*inputs))


@pytest.mark.parametrize("kind", ["pt2", "onnx"])
@pytest.mark.thorough
def test_images_take_any_size_only_where_the_model_does(kind):
    model = Wrapped(nn.Conv2d(3, 4, 3, 2), nn.AdaptiveAvgPool2d(1), nn.Flatten())
    line, call = exported(model, torch.zeros(1, 3, 16, 16), kind)
    assert line.startswith("It takes the shape [any, 3, any, any].")
    torch.testing.assert_close(call(image := torch.rand(2, 3, 41, 10)), model(image))
    flat = Wrapped(nn.Flatten(), nn.Linear(16, 2))
    assert exported(flat, torch.zeros(1, 1, 4, 4), kind)[0] == "It takes the shape [any, 1, 4, 4]."


@pytest.mark.parametrize("kind", ["pt2", "onnx"])
@pytest.mark.thorough
def test_a_branch_on_a_size_is_never_taken_wrongly(kind):
    line, call = exported(Branches(), torch.zeros(1, 4), kind)
    assert line.startswith("note: it takes only the example's sizes")
    with pytest.raises(Exception, match=r"(?i)guard|expected"):
        call(torch.zeros(2, 5))


class FarBranch(LightningModule):
    def forward(self, x):
        return x + 1 if x.shape[1] > 200 else x * 2


@pytest.mark.parametrize("kind", ["pt2", "onnx"])
@pytest.mark.thorough
def test_a_branch_far_from_the_example_is_found(kind):
    line, call = exported(FarBranch(), torch.zeros(1, 4), kind)
    assert ("at a size of 201" if kind == "pt2" else "only the example's sizes") in line
    with pytest.raises(Exception, match=r"(?i)guard|expected"):
        call(torch.zeros(2, 300))
