"""Import modules from copies of their sources, in this process and in those that it starts."""

import io
import sys
from collections.abc import Callable, Mapping
from functools import partial
from importlib.machinery import ModuleSpec, SourceFileLoader
from importlib.util import spec_from_file_location
from pathlib import Path
from types import CodeType
from typing import IO, Any

from ...common.errors import Refusal
from ...common.storage.code_copy import Module
from ...common.storage.inputs import digest, digest_of
from .patching import replace
from .spawned import in_each_spawned_process


def import_from(modules: Mapping[str, Module]) -> None:
    """Each module keeps the name of its file, so that it finds whatever lies beside that."""
    for name, module in modules.items():
        file = getattr(sys.modules.get(name), "__file__", None)
        copied = isinstance(getattr(sys.modules.get(name), "__loader__", None), _CopyLoader)
        if file and not copied and digest(Path(file)) != digest_of(module.source):
            raise Refusal(f"the current {name} is imported already.", "a new Python process")
    sys.meta_path.insert(0, _Finder(modules))
    sources = {Path(it.file).resolve(): it.source for it in modules.values()}
    replace(io, "open_code", partial(_open_copy, io.open_code, sources))  # as runpy reads a script
    in_each_spawned_process(__name__, partial(import_from, modules))


def _open_copy(
    stock: Callable[[str], IO[bytes]], sources: Mapping[Path, bytes], path: str
) -> IO[bytes]:
    source = sources.get(Path(path).resolve())
    return stock(path) if source is None else io.BytesIO(source)


class _Finder:
    def __init__(self, modules: Mapping[str, Module]) -> None:
        self._modules = modules

    def find_spec(self, name: str, *_: Any) -> ModuleSpec | None:
        if (module := self._modules.get(name)) is None:
            return None
        return spec_from_file_location(name, module.file, loader=_CopyLoader(name, module))


class _CopyLoader(SourceFileLoader):
    def __init__(self, name: str, module: Module) -> None:
        super().__init__(name, module.file)
        self._source = module.source

    def get_data(self, path: str) -> bytes:
        return self._source if path == self.path else super().get_data(path)

    def get_code(self, fullname: str) -> CodeType:
        return self.source_to_code(self._source, self.path)  # never from the file's cache
