"""Follow `extends` and groups to the documents that make up a config, in the order of merging."""

import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

from ..errors import Refusal, UnknownConfig, suggest
from ..frozen_code import is_file
from ..project import CONFIGS, short_path
from . import hydra, lightning_cli
from .origins import COMMAND_LINE, Origin, Origins
from .sections import CLASS_PATH, GROUPS, SCRIPT, TARGET, WANDB_CONFIG
from .tree import with_literals
from .wandb_variables import agents_values
from .yaml_reader import MAX_DEPTH, Document, read_file

EXTENDS = "extends"
BASE = CONFIGS / "base.yaml"
_CLASS = re.compile(r"(\w+\.)+[A-Z]\w*")

Kind = Literal["base", "file", "group"]
Chain = tuple[Path, ...]  # the files that have led to one, the experiment file first


@dataclass(frozen=True)
class Layer:
    document: Document
    kind: Kind


class Layers:
    def __init__(self) -> None:
        self._layers: list[Layer] = []
        self._merged: set[Path] = set()  # one that two files extend comes before both, once
        self.folders: list[Path] = []  # of the experiment files, where their modules may lie

    def documents(self) -> list[Document]:
        if any(layer.document.values.get(SCRIPT) for layer in self._layers):
            for section in GROUPS:  # a script's own arguments stand
                self._drop(section, "base")
        documents = [layer.document for layer in self._layers]
        for base in (layer.document for layer in self._layers if layer.kind == "base"):
            base.origins.update({k: replace(it, default=True) for k, it in base.origins.items()})
        lightning_cli.append_callbacks(documents)
        return documents

    def add_stored(self, document: Document) -> None:
        """Add a run's own config, which is whole, and names no other file."""
        self._layers.append(Layer(document, "file"))

    def add_script(self, command: Sequence[str]) -> None:
        script: dict[str, Any] = {"command": [*command]}
        if chosen := agents_values():  # a resume has no agent to ask
            script[WANDB_CONFIG] = chosen
        keys = (SCRIPT, *(f"{SCRIPT}.{name}" for name in script))
        origins = Origins({it: Origin(COMMAND_LINE) for it in keys})
        self._layers.append(Layer(Document({SCRIPT: with_literals(script)}, origins), "file"))

    def add_file(self, path: Path, chain: Chain = (), kind: Kind = "file") -> None:
        chain = _extended(chain, path)
        if path.resolve() in self._merged:
            return
        self._merged.add(path.resolve())
        document = lightning_cli.from_file(read_file(path))
        hydra.refuse_defaults(document)
        values, origins = document.values, document.origins
        for name in _names(origins, EXTENDS, values.pop(EXTENDS, None)):
            folders = (path.parent, CONFIGS)
            self.add_file(_find(name, folders, origins.label(EXTENDS), chain), chain, kind)
        for section in GROUPS:
            if names := _chosen(document, section):
                self.choose(section, names, origins.label(section), chain, kind)
        for section, value in values.items():
            if value is None and origins[str(section)].text and section not in ("model", "trainer"):
                self._drop(section, "file", "group")  # `data: null`, but not a bare `data:`
        self._layers.append(Layer(_translated(document), kind))
        if kind == "file":
            self.folders.append(path.parent)

    def choose(
        self, section: str, names: Sequence[str], label: str, chain: Chain, kind: Kind = "file"
    ) -> None:
        """Put a group's files in the place of what the section has held so far."""
        if section == "trainer":  # the files' own limits hold on any machine
            self._drop(section, "group")
        else:
            self._drop(section, "file", "group", *(() if section == "callbacks" else ("base",)))
        merged: set[Path] = set()
        beside = [chain[-1].parent] if chain else []
        roots = [*beside, *(it for each in beside for it in each.parents if it.name == "configs")]
        folders = [*(root / section for root in (*roots, CONFIGS)), *beside]
        for name in names:
            try:
                path = _find(name, folders, label, chain, bare_names_in=len(roots) + 1)
            except UnknownConfig:
                if not _CLASS.fullmatch(name):
                    raise
                documents = [lightning_cli.naming_a_class(section, name, label)]
            else:
                documents = [*_group(section, path, chain, merged)]
            self._layers += [Layer(it, "base" if kind == "base" else "group") for it in documents]

    def _drop(self, section: str, *kinds: str) -> None:
        for layer in self._layers:
            if layer.kind in kinds and section in layer.document.values:
                del layer.document.values[section]
                layer.document.origins.forget(section)


def is_a_name(value: object) -> bool:
    """Tell whether a section's value names a group's file."""
    return isinstance(value, str) and "${" not in value and value != "???"


def _chosen(document: Document, section: str) -> list[str]:
    """Take the names out of `model: NAME`, or out of `model: {extends: NAME, ...}`."""
    value = document.values.get(section)
    if is_a_name(value):
        return [document.values.pop(section)]
    if not isinstance(value, dict) or TARGET in value or CLASS_PATH in value:
        return []  # then `extends` would be one of that class's arguments
    if not isinstance(value.get(EXTENDS), str | list):
        return []
    return _names(document.origins, f"{section}.{EXTENDS}", value.pop(EXTENDS))


def _group(section: str, path: Path, chain: Chain, merged: set[Path]) -> Iterator[Document]:
    chain = _extended(chain, path)
    if path.resolve() in merged:
        return
    merged.add(path.resolve())
    document = read_file(path)
    if [*document.values] != [section]:  # it holds the node alone
        document = read_file(path, section)
    node, key = document.values[section], f"{section}.{EXTENDS}"
    hydra.refuse_defaults(document, section)
    names = node.pop(EXTENDS, None) if isinstance(node, dict) else None
    for name in _names(document.origins, key, names):
        folders = (path.parent, CONFIGS / section)
        found = _find(name, folders, document.origins.label(key), chain)
        yield from _group(section, found, chain, merged)
    yield _translated(document)


def _translated(document: Document) -> Document:
    return lightning_cli.lifted(hydra.without_trainers_target(document))


def _names(origins: Origins, key: str, value: Any) -> list[str]:
    if value is None:
        return []
    names = origins.as_typed(key, value)
    names = names if isinstance(names, list) else [names]
    if not all(is_a_name(name) and name for name in names):
        raise Refusal(
            f"{origins.label(key)} must be a config's name or path, or a list of them. It is read "
            "before any ${...} is."
        )
    return names


def _extended(chain: Chain, path: Path) -> Chain:
    if path.resolve() in map(Path.resolve, chain):
        raise Refusal(f"these configs extend each other in a cycle: {_shown((*chain, path))}.")
    if len(chain) > MAX_DEPTH:
        raise Refusal(f"over {MAX_DEPTH} configs extend each other: {_shown(chain)}.")
    return (*chain, path)


def _find(
    name: str, folders: Sequence[Path], label: str, chain: Chain, bare_names_in: int | None = None
) -> Path:
    """Return the first file of this name. A suffix may be left out in the first few folders."""
    spelled = os.path.expanduser(name.replace("\\", "/"))  # noqa: PTH111
    bare = folders[:bare_names_in]
    candidates = [
        Path(os.path.normpath(folder / f"{spelled}{suffix}"))
        for folder in folders
        for suffix in (("", ".yaml", ".yml") if folder in bare else ("",))
    ]
    if bare_names_in:  # a group's path may be typed, and then starts from the working folder
        candidates.append(Path(spelled).absolute())
    if found := [path for path in candidates if is_file(path)]:
        # So a file may extend the one in configs/ that has its own name.
        return min(found, key=lambda path: bool(chain) and path.resolve() == chain[-1].resolve())
    known = {path.stem for folder in bare for path in folder.glob("*.y*ml")}
    places = " or ".join(dict.fromkeys(short_path(folder) for folder in bare))
    way = f" The chain: {_shown(chain)} -> {name}." if chain else ""
    raise UnknownConfig(f"{label}: there is no {name} in {places}.{way} {suggest(name, known)}")


def _shown(chain: Chain) -> str:
    return " -> ".join(map(short_path, chain))
