"""Overhear what is logged to an experiment, and read W&B's media, which show no content."""

import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from .patching import replace, wrap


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


def file_and_caption(media: object) -> tuple[Path | None, str]:
    """Call this before it is logged, which may move the file."""
    is_theirs = any(it.__module__.startswith("wandb.") for it in type(media).__mro__)
    own = vars(media) if is_theirs else {}
    return Path(own["_path"]) if own.get("_path") else None, own.get("_caption") or ""
