"""A vendored library that plans, launches and records runs. Only `__all__` is public.

Don't edit this folder: the `update` command replaces it as a whole.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from .common.errors import Refusal

if TYPE_CHECKING:
    from .adapter.hogwild.strategy import HogwildStrategy
    from .adapter.loaders.loader import loader
    from .adapter.safeguards.callback import Safeguards
    from .tools.datasets.pretrained import packed, unpacked
    from .tools.datasets.split import Split
    from .tools.datasets.table import Notation, Table
    from .tools.datasets.table_files import read_table

__all__ = [
    "HogwildStrategy",
    "Notation",
    "Refusal",
    "Safeguards",
    "Split",
    "Table",
    "loader",
    "packed",
    "read_table",
    "unpacked",
]

# Imported on first use, because the supervisor must not import torch.
_MODULES = {
    "HogwildStrategy": ".adapter.hogwild.strategy",
    "Notation": ".tools.datasets.table",
    "Safeguards": ".adapter.safeguards.callback",
    "Split": ".tools.datasets.split",
    "Table": ".tools.datasets.table",
    "loader": ".adapter.loaders.loader",
    "packed": ".tools.datasets.pretrained",
    "read_table": ".tools.datasets.table_files",
    "unpacked": ".tools.datasets.pretrained",
}
imported_names: set[str] = set()  # those of them that the user's code has asked for


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    imported_names.add(name)
    return getattr(import_module(_MODULES[name], __name__), name)
