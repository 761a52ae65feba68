"""Find the class or function that a dotted path names."""

import sys
import traceback
from contextlib import suppress
from pathlib import Path
from types import ModuleType
from typing import Any

from ...adapter.compat.annotations import settle_annotations
from ...adapter.compat.copied_modules import import_from
from ...adapter.compat.lightning_1x import written_for_1x
from ...adapter.compat.old_names import alias_old_names, refuse_if_of_an_old_package
from ...adapter.compat.seeded_imports import import_seeded
from ...adapter.compat.trainer import fit_raising
from ...common.config.config import Config
from ...common.errors import Refusal, suggest
from ...common.project import forget_folder, is_foreign, short_path
from ...common.storage.changes import saved_code
from .nodes import Place


def extend_search_path(config: Config) -> None:
    """A module may lie in the working folder or beside its config, but never in a run folder."""
    with suppress(Refusal):  # being too late matters only to a config with such a class
        alias_old_names()
    sys.path += [it for it in ("", *map(str, config.source.modules)) if it not in sys.path]
    if config.source.stored:
        forget_folder(config.source.path.parent)
    if modules := saved_code(config):
        import_from(modules)


def is_dotted(path: Any) -> bool:
    return isinstance(path, str) and "." in path and all(map(str.isidentifier, path.split(".")))


def import_target(config: Config, place: Place) -> Any:
    label, path = config.origins.label(place.key), place.value
    if not is_dotted(path):
        raise Refusal(f"{label} must be a dotted class path such as my_file.MyClass, not {path!r}.")
    if path.startswith("__main__."):
        raise Refusal(
            f"{label}: {path} is in a notebook's cell or in a script, and a file can't name that.",
            f"giving the class to run(), as in {{{place.key!r}: {path.rpartition('.')[2]}}}, or "
            "putting it into a module with %%writefile",
        )
    target: Any
    target, owner = _longest_module(config, label, path.rpartition(".")[0])
    for name in path.removeprefix(f"{owner}.").split("."):
        if not hasattr(target, name):
            if cause := written_for_1x(AttributeError(name=name, obj=target)):
                raise Refusal(f"{label}: {cause[0]}", cause[1])
            members = getattr(target, "__dict__", {}).items()
            known = [k for k, it in members if callable(it) or isinstance(it, classmethod)]
            raise Refusal(f"{label}: {owner} has no {name}. {suggest(name, known)}")
        target, owner = getattr(target, name), f"{owner}.{name}"
        if isinstance(target, type):
            refuse_if_of_an_old_package(target)
            settle_annotations(target)
    if not callable(target):
        raise Refusal(f"{label}: {path} is not a class or a function.")
    return target


def _longest_module(config: Config, label: str, path: str) -> tuple[ModuleType, str]:
    """Import as much of `path` as is a module. The rest may be a class that has the method."""
    if config.source.stored and _lies_in(path, config.source.path.parent.resolve()):
        raise Refusal(f"{label}: {path} lies in the run folder, which is never imported.")
    unguarded = Refusal(
        f"{label}: {path} has no main guard, so it starts training when it is imported.",
        'indenting that code under `if __name__ == "__main__":`',
    )
    try:
        with fit_raising(unguarded):
            return import_seeded(path, config.run.seed), path
    except (ImportError, SyntaxError) as error:
        missing = error.name if isinstance(error, ModuleNotFoundError) else None
        parent, _, name = (missing or "").rpartition(".")
        if f"{path}.".startswith(f"{missing}.") and hasattr(sys.modules.get(parent), name):
            return sys.modules[parent], parent
        if cause := written_for_1x(error):
            frames = traceback.extract_tb(error.__traceback__)
            files = [it for it in frames if it.name == "<module>"]  # which may be a library's
            line = f"{short_path(files[-1].filename)}:{files[-1].lineno}: " if files else ""
            raise Refusal(f"{label}: can't import {path}. {line}{cause[0]}", cause[1]) from None
        raise Refusal(
            f"{label}: can't import {path}: {error}. Modules are looked for in the environment "
            "and the working folder, and beside the config."
        ) from None


def _lies_in(module: str, folder: Path) -> bool:
    """Tell whether an import could reach into `folder`, as that of runs.theirs.model would."""
    roots = (Path(entry, *module.split(".")).resolve() for entry in sys.path)
    return is_foreign(folder) and any(root.is_relative_to(folder) for root in roots)
