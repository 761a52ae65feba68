"""Patches of the libraries that open a file for writing in C, where Python would not hear of it."""

import os
import sys
from collections.abc import Callable
from functools import reduce, wraps
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from types import ModuleType
from typing import Any, NamedTuple

from .patching import replace
from .spawned import in_each_spawned_process


class _Writer(NamedTuple):
    function: str
    place: int  # of the file's name among the arguments
    keyword: str
    takes_a_mode: bool = False  # as its next argument


_WRITERS = {
    "torch": [
        _Writer("_C.PyTorchFileWriter.__init__", 1, "file_name"),  # torch.save and export.save
        _Writer("_C.ScriptModule.save", 1, "filename"),
    ],
    "safetensors.torch": [_Writer("save_file", 1, "filename")],
    "safetensors.numpy": [_Writer("save_file", 1, "filename")],
    "pandas": [_Writer("DataFrame.to_parquet", 1, "path")],
    "pyarrow.parquet": [_Writer("ParquetWriter.__init__", 1, "where")],
    "h5py": [_Writer("File.__init__", 1, "name", takes_a_mode=True)],
}
_MODES = {"r": "r", "w": "w", "w-": "w", "x": "w"}  # h5py's. Its others edit the file.


def destination(name: str | os.PathLike[str], mode: str) -> str | os.PathLike[str]:
    """Return the file that the library is to open. `RepeatedWrites` replaces this function."""
    if mode != "r":
        sys.audit("open", os.fspath(name), mode, os.O_WRONLY | os.O_CREAT)
    return name


def hear_native_writes() -> None:
    """Holds in this process and in those that it spawns. It imports none of the libraries."""
    if _IMPORTS not in sys.meta_path:
        sys.meta_path.insert(0, _IMPORTS)
        for name in _WRITERS.keys() & sys.modules.keys():
            _patch(sys.modules[name])
        in_each_spawned_process(__name__, hear_native_writes)


def _patch(module: ModuleType) -> None:
    for writer in _WRITERS[module.__name__]:
        *path, name = writer.function.split(".")
        owner = reduce(getattr, path, module)
        replace(owner, name, _redirected(getattr(owner, name), writer))


def _redirected(stock: Callable[..., Any], writer: _Writer) -> Callable[..., Any]:
    @wraps(stock)
    def write(*args: Any, **kwargs: Any) -> Any:
        by_place = dict(enumerate(args))
        given: dict[Any, Any] = by_place if writer.place in by_place else kwargs
        name = given.get(key := writer.place if given is by_place else writer.keyword)
        if isinstance(name, str | os.PathLike) and "://" not in str(name):
            mode = by_place.get(writer.place + 1, kwargs.get("mode", "r"))
            mode = _MODES.get(mode, "r+") if writer.takes_a_mode else "w"
            given[key] = os.fspath(destination(name, mode))
        return stock(*by_place.values(), **kwargs)

    return write


class _Imports:
    """Patches each library once Python's own finders have found and imported it."""

    def __init__(self) -> None:
        self._asking: set[str] = set()

    def find_spec(self, name: str, *_: Any) -> ModuleSpec | None:
        if name not in _WRITERS or name in self._asking:
            return None
        self._asking.add(name)
        try:
            spec = find_spec(name)
        finally:
            self._asking.remove(name)
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def execute_and_patch(module: ModuleType) -> None:
                execute(module)
                if module.__name__ == name:  # a loader may serve other modules too
                    _patch(module)

            replace(spec.loader, "exec_module", execute_and_patch)
        return spec


_IMPORTS = _Imports()
