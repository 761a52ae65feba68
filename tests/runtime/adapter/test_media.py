import os
import re
import time
from pathlib import Path

import numpy as np
import pytest
import torch
import wandb
from beside_one import train
from collective_cases import WithoutStatistics
from lightning.pytorch import Callback

from groundrod.runtime.adapter.media import items
from groundrod.runtime.common.storage.media import Entry, Item
from groundrod.runtime.supervisor.gallery import Gallery

from warm import command, linux, show_lightnings_log

MARKUP = "<script>alert(1)</script>"


class Shows(WithoutStatistics):
    def on_train_epoch_end(self):
        logger, picture = self.logger, torch.rand(3, 8, 8)
        logger.log_image("drawn", [np.zeros((8, 8, 3), np.uint8)], caption=[MARKUP])
        logger.log_text("said", ["who", "what"], [[f"epoch {self.current_epoch}", MARKUP]])
        logger.experiment.add_images("grid", torch.stack([picture, picture]), self.global_step)
        logger.experiment.add_text("note", MARKUP)
        if self.trainer.is_global_zero:
            Path("a.wav").write_bytes(items.add_audio("", torch.zeros(80))[2][0].content)
            if os.environ["WANDB_MODE"] == "disabled":  # or W&B would need soundfile
                logger.log_audio("heard", ["a.wav"])
            wandb.log({"page": wandb.Html(MARKUP, inject=False), "plain": "words"})


@linux
@pytest.mark.parametrize("mode", ["disabled", "offline"])
@pytest.mark.thorough_except("*disabled*")
def test_media_are_in_the_report_by_step_across_a_resume(mode):
    train(Shows, f"wandb.mode={mode}", "model.stop_at=15", expect=143)
    command("resume", "many", "model.stop_at=null")
    page = Path("many/report.html").read_text()
    assert "<script" not in page
    sections = dict(it.split("</h2>", 1) for it in page.split("<h2>")[1:])
    shown = {"drawn": "data:image/png", "grid": "data:image/png", "heard": "data:audio/wav"}
    shown |= dict.fromkeys(("said", "note", "page"), "&lt;script&gt;") | {"plain": "words"}
    if mode != "disabled":
        del shown["heard"]
    for name, content in shown.items():
        assert re.findall(r"step (\d+)<", sections[name]) == ["24", "12"], name
        assert sections[name].count(content) == 2, name


def test_a_long_run_keeps_steps_from_all_over_and_a_resume_drops_the_later_ones():
    gallery, path = Gallery(str.upper), Path("media.json")
    for step in range(1000):
        gallery.add(Entry(name="a", step=step, items=[Item(text="b")], logged_after=step))
    steps = [it.step for it in gallery.by_name["A"]]
    assert (len(steps), steps[0], steps[-1]) == (50, 0, 999)
    assert max(np.diff(steps)) < 60
    gallery.write(path)
    (resumed := Gallery(str)).read(path, rows=500)
    assert resumed.by_name["A"] == [it for it in gallery.by_name["A"] if it.step <= 500]


class Sleeps(Callback):
    def on_train_batch_start(self, *_):
        time.sleep(0.004)


class Slow(WithoutStatistics):
    def training_step(self, batch):
        time.sleep(0.03 * self.global_rank)
        return super().training_step(batch)


@linux
def test_the_profile_fits_a_screen_and_shows_the_wait_for_a_slow_rank(monkeypatch):
    show_lightnings_log(monkeypatch)
    output = train(Slow, "trainer.profiler=simple", f"callbacks.own._target_={__name__}.Sleeps")
    profile = output[output.index("profile of 24 steps") :].partition("to repeat")[0]
    parts = {
        name.strip(): float(it) for name, it in re.findall(r"\n  ([a-z ]+)(\d+\.\d\d) ", profile)
    }
    assert {"loading", "forward", "backward", "optimizer", "saving"} < {
        it for it in parts if parts[it]
    }
    assert (parts["communication"] > 10, parts["other hooks"] > 4) == (True, True)
    assert len(profile.splitlines()) < 24
    assert "Sleeps.on_train_batch_start" in profile
    assert "Resumer" not in output
    assert "communication" in Path("many/report.html").read_text()
