"""Read a checkpoint's plain values. No torch is imported, and no code is run."""

import pickle
import zipfile
from pathlib import Path
from typing import Any

from ..errors import Refusal


def plain_values(path: Path) -> dict[str, Any]:
    try:
        with zipfile.ZipFile(path) as archive:
            name = next(it for it in archive.namelist() if it.endswith("/data.pkl"))
            return dict(_PlainValues(archive.open(name)).load())
    except Exception:  # damage raises many kinds
        raise Refusal(f"its {path.name} can't be read, so the others may be needed") from None


class _Anything(dict[Any, Any]):
    """Stands in for each object, and takes whatever a pickle does to it."""

    def __init__(self, *_: Any, **__: Any) -> None: ...
    def __setstate__(self, state: Any) -> None: ...
    def append(self, item: Any) -> None: ...
    def __hash__(self) -> int:  # type: ignore[override]
        return id(self)


class _PlainValues(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> type:
        return _Anything

    def persistent_load(self, pid: Any) -> None:
        """Leave out the tensors' data."""
