"""Let a batch be a frozen dataclass, which Lightning's helper for collections refuses."""

import copy
import dataclasses
from functools import cache
from typing import Any

from lightning_utilities.core import apply_func

from .patching import replace


@cache
def allow_frozen_dataclasses() -> None:
    """It then makes a changed copy, as it does of any other dataclass."""
    stock = apply_func._apply_to_collection_slow

    def apply(data: Any, dtype: Any, function: Any, *args: Any, **options: Any) -> Any:
        kind = getattr(type(data), "__dataclass_params__", None)
        if not (kind and kind.frozen) or isinstance(data, dtype) or options.get("allow_frozen"):
            return stock(data, dtype, function, *args, **options)
        changed = copy.copy(data)
        for name in (it.name for it in dataclasses.fields(data) if hasattr(data, it.name)):
            object.__setattr__(
                changed, name, apply(getattr(data, name), dtype, function, *args, **options)
            )
        return changed

    replace(apply_func, "_apply_to_collection_slow", apply)
