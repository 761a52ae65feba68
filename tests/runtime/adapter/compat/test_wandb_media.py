import numpy as np
import pytest
import wandb
from PIL import Image

from groundrod.runtime.adapter.compat.wandb_media import (
    file_and_caption,
    overhear,
    scale_float_images,
)


def test_an_images_file_and_caption_are_found():
    path, caption = file_and_caption(wandb.Image(np.zeros((3, 5, 3), np.uint8), caption="dark"))
    with Image.open(path) as image:
        assert (image.size, caption) == ((5, 3), "dark")
    assert file_and_caption(object) == (None, "")


@pytest.mark.in_fork
def test_floats_are_not_black():
    scale_float_images()
    for values, pixels in [([0, 1], [0, 255]), ([-1, 0], [0, 127]), ([1, 200], [1, 200])]:
        image = wandb.Image(np.array([values, values], np.float32)).image
        assert np.array(image)[0].tolist() == pixels


@pytest.mark.in_fork
def test_the_runs_log_and_the_modules_are_overheard_once():
    run, heard = wandb.init(mode="disabled"), []
    overhear(run, "log", lambda stock, data: heard.append("replaced"))
    overhear(run, "log", lambda stock, data: heard.append(data))
    run.log({"a": 1}), wandb.log({"b": 2})
    assert heard == [{"a": 1}, {"b": 2}]
