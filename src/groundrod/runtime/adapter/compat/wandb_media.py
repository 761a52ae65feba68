"""Overhear what is logged to an experiment, and read W&B's media, which show no content."""

import sys
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

from .patching import replace, wrap

_DARKEST = 8  # of an image that is meant to go up to 255


def overhear(experiment: object, method: str, action: Callable[..., Any]) -> None:
    """`action` gets the method and then its arguments, and calls it. It replaces an earlier one."""
    if (stock := getattr(experiment, method, None)) is None:
        return
    if getattr(stock, "wrapper", None) is _through:
        stock.action = action
    else:
        wrap(experiment, method, _through, action)
    wandb = sys.modules.get("wandb")
    if method == "log" and wandb and wandb.run is experiment:
        replace(wandb, "log", getattr(experiment, method))


def _through(stock: Any, action: Any, /, *args: Any, **kwargs: Any) -> Any:
    return action(stock, *args, **kwargs)


@cache
def scale_float_images() -> None:
    """W&B takes floats for values up to 255, so a model's usual pictures would come out black."""
    from wandb.sdk.data_types import image

    stock = image._convert_to_uint8

    def convert(data: Any) -> Any:
        if data.dtype.kind == "f" and data.size and abs(data).max() < _DARKEST:
            low, high = min(data.min(), -1) if data.min() < 0 else 0, max(data.max(), 1)
            data = (data - low) / (high - low) * 255
        return stock(data)

    replace(image, "_convert_to_uint8", convert)


def file_and_caption(media: object) -> tuple[Path | None, str]:
    """Call this before it is logged, which may move the file."""
    is_theirs = any(it.__module__.startswith("wandb.") for it in type(media).__mro__)
    own = vars(media) if is_theirs else {}
    return Path(own["_path"]) if own.get("_path") else None, own.get("_caption") or ""
