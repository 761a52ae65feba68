"""Write a config that extends the user's, with their overrides and the settings that were kept."""

import hashlib
import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from ...common.config.config import Config, as_overrides, split_name
from ...common.config.layers import EXTENDS, is_a_name
from ...common.config.secrets import HIDDEN
from ...common.config.sections import GROUPS
from ...common.config.tree import literal
from ...common.config.yaml_reader import parse_typed
from ...common.errors import Refusal
from ...common.project import short_path
from ...common.storage.atomic_write import partial_of, write_text
from ...common.storage.stored_run import new_config

_HEADING = "# Written by `tune`, for the machine on which it ran. Checksum: {}\n"


class TunedFile:
    def __init__(self, path: Path | None, words: Sequence[str], config: Config) -> None:
        """Refuse now, before any trial, a file that can't be written or would mean another run."""
        self._config = config
        source = config.source.path
        self.path = (path or source.with_name(f"{source.stem}_tuned.yaml")).expanduser().absolute()
        self._overrides = split_name(config.source.arguments[1:])[1]  # without secrets
        pairs = zip(split_name(words)[1], self._overrides, strict=True)
        self.secrets = {it.partition("=")[0]: it for it, kept in pairs if HIDDEN.search(kept)}
        try:
            self._refuse_to_replace()
            self.path.parent.mkdir(parents=True, exist_ok=True)
            self._rehearse(partial_of(self.path))
        except OSError as error:
            problem = f"can't write {short_path(self.path)}: {error.strerror}."
            raise Refusal(problem, "another --output") from None

    def write(self, settings: Mapping[str, object]) -> None:
        self._refuse_to_replace()  # again, as the trials took a while
        write_text(self.path, self._text(settings))

    def _refuse_to_replace(self) -> None:
        if not self.path.exists():
            return
        name, origins = short_path(self.path), self._config.origins.values()
        is_read = any(origin.where.startswith(f"{name} line") for origin in origins)
        if is_read or self.path.samefile(self._config.source.path):
            raise Refusal(f"{name} is part of the config that is tuned.", "another --output")
        content = self.path.read_text(encoding="utf-8", errors="replace")
        if content and content != _sealed(content.partition("\n")[2]):
            problem = f"{name} exists, and tune did not write it as it is now."
            raise Refusal(problem, "another --output, or deleting that file")

    def _rehearse(self, draft: Path) -> None:
        draft.write_text(self._text({}), encoding="utf-8")
        try:
            with suppress(Refusal):
                again = new_config([str(draft), *self.secrets.values()])
                if again.to_dict() == self._config.to_dict():
                    return
        finally:
            draft.unlink()
        raise Refusal(
            f"in {short_path(self.path)} these overrides would not mean what they do here.",
            "an --output beside the config, or writing them into the config first",
        )

    def _text(self, settings: Mapping[str, object]) -> str:
        source = self._config.source.path.absolute()
        with suppress(ValueError):  # on another drive
            source = Path(os.path.relpath(source, self.path.parent))
        tree: dict[str, Any] = {EXTENDS: source.as_posix()}
        for word in (*self._overrides, *as_overrides(settings)):
            _put(tree, self._config, *word.split("=", 1))
        text: str = yaml.dump(tree, Dumper=_Dumper, sort_keys=False, allow_unicode=True)
        return _sealed(text)


def _sealed(text: str) -> str:
    return _HEADING.format(hashlib.sha256(text.encode()).hexdigest()[:12]) + text


def _put(tree: dict[str, Any], config: Config, key: str, text: str) -> None:
    if key in GROUPS and is_a_name(parse_typed(text)) and not text.startswith(("[", "{")):
        key = f"{key}.{EXTENDS}"
    *parents, name = key.split(".")
    merged: Any = config.stored_values()
    for parent in parents:
        merged = merged.get(parent) if isinstance(merged, dict) else None
        if isinstance(merged, list):  # a file can only replace a list as a whole
            tree[parent] = _quoted(merged)
            return
        if not isinstance(tree.get(parent), dict):
            tree[parent] = {}
        tree = tree[parent]
    tree[name] = _as_typed(text)


def _as_typed(text: str) -> Any:
    if len(text) > 1 and text[0] == text[-1] and text[0] in "'\"":
        return _Quoted(text[1:-1])
    if text.startswith(("[", "{")):
        with suppress(yaml.YAMLError):
            return _tree_of(yaml.compose(text, yaml.SafeLoader))
    return _plain(text)


def _plain(text: str) -> Any:
    return None if text == "None" else _Plain(text)


def _tree_of(node: Any) -> Any:
    if isinstance(node, yaml.MappingNode):
        return {_tree_of(name): _tree_of(value) for name, value in node.value}
    if isinstance(node, yaml.ScalarNode):
        return (_Quoted if node.style else _plain)(node.value)
    return [*map(_tree_of, node.value)]


def _quoted(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _quoted(it) for name, it in value.items()}
    if isinstance(value, list):
        return [*map(_quoted, value)]
    return _Quoted(literal(value)) if isinstance(value, str) else value


class _Plain(str):
    """A value that is written as it was typed, so that `010` stays what it was."""


class _Quoted(str):
    pass


class _Dumper(yaml.SafeDumper):
    def plain(self, text: _Plain) -> yaml.Node:
        tag = self.resolve(yaml.ScalarNode, text, (True, False))  # type: ignore[no-untyped-call, unused-ignore]
        return self.represent_scalar(tag, str(text))

    def quoted(self, text: _Quoted) -> yaml.Node:
        return self.represent_scalar("tag:yaml.org,2002:str", str(text), "'")


_Dumper.add_representer(_Plain, _Dumper.plain)
_Dumper.add_representer(_Quoted, _Dumper.quoted)
