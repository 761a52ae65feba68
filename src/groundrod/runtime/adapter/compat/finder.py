"""Hear the result of Lightning's learning-rate finder, which has no hook for it."""

from collections.abc import Callable
from functools import cache
from typing import Any

from lightning.pytorch.callbacks import lr_finder

from .patching import replace


@cache
def after_each_search(hear: Callable[[list[float], list[float], float | None], Any]) -> None:
    """`hear` gets the rates, their losses and the suggestion."""
    stock = vars(lr_finder)["_lr_find"]

    def search(*args: Any, **kwargs: Any) -> Any:
        if (found := stock(*args, **kwargs)) and (results := found.results).get("lr"):
            has_enough = sum(it == it for it in results["loss"]) > 12  # or else it complains again
            hear(results["lr"], results["loss"], found.suggestion() if has_enough else None)
        return found

    replace(lr_finder, "_lr_find", search)
