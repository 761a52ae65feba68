import shutil
from pathlib import Path

import pytest
import torch
from beside_one import words
from collective_cases import WithoutStatistics
from safetensors.torch import load_file, save_file
from torch import nn

from groundrod.runtime import Refusal
from groundrod.runtime.adapter.checkpointing.init_parts import Parts

from warm import baseline, checkpoint, command, linux


class Probe(WithoutStatistics):
    def __init__(self, stop_at=None):
        super().__init__(stop_at)
        self.encoder, self.head = self.net[:3].requires_grad_(False), nn.Linear(16, 1)
        del self.net

    def loss(self, batch):
        return (self.head(self.encoder(batch[0]))[:, 0] - batch[1]).square().mean()

    def test_step(self, batch):
        self.log("test/loss", self.loss(batch))

    def test_dataloader(self):
        return self.train_dataloader()


@linux
@pytest.mark.parametrize(
    ("source", "strategy"),
    [
        ("first", "auto"),
        ("first/checkpoints/last.ckpt", "ddp_fork"),
        ("first/model.safetensors", "ddp_fork"),
        ("first", "hogwild"),
    ],
)
@pytest.mark.thorough_except("*safetensors*")
def test_a_second_stage_starts_from_a_part_and_then_needs_the_first_no_more(source, strategy):
    baseline("first", *words(WithoutStatistics, 1))
    command("export", "first", "--format=safetensors")
    weights = checkpoint("first")["state_dict"]
    torch.testing.assert_close(load_file("first/model.safetensors"), weights, rtol=0, atol=0)
    start = f"run.init_from={source}", "run.init_parts={encoder: net}", "run.dir=second"
    settings = words(Probe, 1 if strategy == "auto" else 2, *start, f"trainer.strategy={strategy}")
    output = command("train", *settings).output
    assert "loaded encoder from net (3 tensors)\n  left as built: head (2 tensors)" in output
    assert "not used: net.3 (2 tensors)" in output
    shutil.rmtree("first")
    command("resume", "second", "trainer.max_epochs=3")
    assert checkpoint("second")["state_dict"]["encoder.0.weight"].equal(weights["net.0.weight"])
    assert "test/loss" in command("eval", "second", "--from=last").output


@linux
def test_a_name_that_matches_nothing_leaves_no_run():
    save_file({"body.0.weight": torch.ones(16, 8)}, "w.safetensors")
    start = "run.init_from=w.safetensors", "run.init_parts.encoder=bdy", "run.dir=second"
    assert "Did you mean body?" in command("train", *words(Probe, 1, *start), expect=2).output
    assert not Path("second").exists()


SEARCH = """
import lightning as L
from {} import Probe
model, trainer = Probe(), L.Trainer(max_steps=1, logger=False)
model.lr, model.on_train_start = 0.1, lambda: print("sum", model.encoder[0].weight.sum().item())
L.pytorch.tuner.Tuner(trainer).lr_find(model, num_training=14)
trainer.fit(model)
"""


@linux
@pytest.mark.thorough
def test_a_scripts_finder_searches_with_those_weights():
    save_file({"weight": torch.ones(16, 8)}, "w.safetensors")
    Path("train.py").write_text(SEARCH.format(__name__))
    start = "run.init_from=w.safetensors", "run.init_parts={encoder.0: .}"
    assert command("train", *start, "run.dir=run", "--", "train.py").output.count("sum 128.0") == 2
    assert "Learning-rate finder" in Path("run/report.html").read_text()


SAVED = {"a.w": torch.ones(2), "a.fc.w": torch.ones(3), "ab.w": torch.ones(2)}
OWN = {"x.y.w": torch.ones(2), "x.y.fc.w": torch.ones(5), "x.y.twin": torch.ones(2)}
TIED = [["x.y.w", "x.y.twin"]]


@pytest.mark.parametrize(
    "given", [{"x.y": "a", "x.y.fc": None}, {"x": {"y": {"w": "a.w"}}}, {"x.y.w": "a.w"}]
)
def test_the_longest_name_counts(given):
    assert Parts(given, SAVED, "file").match(OWN, TIED) == {"x.y.w": "a.w"}


@pytest.mark.parametrize(
    ("given", "problem"),
    [
        ({"x.y": "a"}, r"x.y.fc.w has the shape \[5\], but a.fc.w has \[3\]"),
        ({"x.y": "ab"}, "file has no ab.fc.w"),
        ({"x.z": "a"}, "names x.z, but the module has no weights there"),
        ({".": "."}, "file has no x.y.w"),
        ({"x": None}, "names no part to load"),
        ({"x": ["a"]}, "must be the name of a part"),
    ],
)
def test_what_does_not_fit_is_refused(given, problem):
    with pytest.raises(Refusal, match=problem):
        Parts(given, SAVED, "file").match(OWN, TIED)
