"""Planning, launching and recording. Only the names in `__all__` are public."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from .errors import Refusal

if TYPE_CHECKING:
    from .parallel.hogwild.strategy import HogwildStrategy
    from .parallel.loading import loader

__all__ = ["HogwildStrategy", "Refusal", "loader"]

# Imported on first use, because the supervisor must not import torch.
_MODULES = {"HogwildStrategy": ".parallel.hogwild.strategy", "loader": ".parallel.loading"}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_MODULES[name], __name__), name)
