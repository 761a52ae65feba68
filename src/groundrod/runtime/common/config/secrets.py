"""Find a config's secrets, and the texts that stand in for them in whatever a run keeps.

A secret from the environment is kept as its `${oc.env:NAME}`, and a typed one as `<hidden:KEY>`.
"""

import base64
import json
import math
import os
import re
import sys
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import Any, TextIO
from urllib.parse import quote, quote_plus, unquote

from .origins import Origins
from .rewriting import rewritten
from .script_words import split_script
from .secret_forms import is_a_word, is_secret, logins_in, secrets_in
from .secret_names import is_a_path, is_secret_variable
from .secret_values import in_dotenv_files, in_environment, secret_variables
from .tree import leaves
from .yaml_reader import parse_scalar

REFERENCE = re.compile(r"\$\{oc\.env:(\w+)\}")
HIDDEN = re.compile(r"<hidden:([\w.-]+)>")
_VARIABLE = re.compile(r"oc\.env:\s*['\"]?(\w+)")
# Shorter texts are not looked for within others, where they would be found by chance.
_SHORTEST, _SHORTEST_UNNAMED = 4, 8


@dataclass(frozen=True)
class Secrets:
    stand_ins: dict[str, str] = field(default_factory=dict, repr=False)  # by the secret
    by_key: dict[str, str] = field(default_factory=dict)  # each value that holds one, as it is kept
    on_file: frozenset[str] = frozenset()  # keys whose secrets the run's config.yaml has already
    in_dotenv: frozenset[str] = field(default=frozenset(), repr=False)

    def replaced(self, text: str) -> str:
        return _swap(text, self.stand_ins, _SHORTEST)

    @classmethod
    def of_variables(cls) -> "Secrets":
        """Return those of the environment, whether or not a config names them."""
        return cls(_references())

    def restored(self, text: str) -> str:
        return _swap(text, {name: secret for secret, name in self.stand_ins.items()})

    def without(self, values: Any, key: str = "", objects: bool = False) -> Any:
        """Return any nested values, such as hyperparameters, without secrets of any source.

        Only what holds a secret is copied. With `objects`, that goes for attributes too.
        """
        stand_ins, known = _references() | self.stand_ins, _distinct(self._known())

        def kept(key: str, value: object) -> object:
            if not isinstance(value, str):
                number = str(value) in stand_ins or len(str(value)) >= _SHORTEST
                secret = number and is_secret(key, value)
                return stand_ins.get(str(value), f"<hidden:{key}>") if secret else value
            if REFERENCE.fullmatch(value) or HIDDEN.fullmatch(value):
                return value
            text = _swap(value, stand_ins, _SHORTEST)
            if text == value and is_secret(key, value):
                return stand_ins.get(value, f"<hidden:{key}>")
            left = _has(text, known) or (text != value and secrets_in(text))
            return f"<hidden:{key}>" if left else text

        return rewritten(values, kept, key, objects)

    def in_arguments(self, words: Sequence[str]) -> tuple[str, ...]:
        """Return a command line as it is kept. A script's flag and its value may be two words."""
        start = len(words) - len(split_script(words)[1] or ())
        script = enumerate(words[start:])
        kept = (self.by_key.get(f"script.command.{i}") or self.in_argument(it) for i, it in script)
        return *map(self.in_argument, words[:start]), *kept

    def in_argument(self, word: str) -> str:
        """Return a word of the command line as it is kept."""
        key, _, value = word.partition("=")
        if "${" in value and not is_secret(key, re.sub(r"\$\{[^,}]*\}", "", value)):
            return self._in_text(word)
        if key in self.by_key or is_secret(key, parse_scalar(value)):
            return f"{key}={self.by_key.get(key, f'<hidden:{key}>')}"
        return self._in_text(word)

    def _in_text(self, text: str) -> str:
        return masked(_swap(text, _references() | self.stand_ins, _SHORTEST), ())

    def mask(self, stream: TextIO) -> None:
        """Hide the secrets in what this process prints from now on, in its tracebacks too."""
        _filter(stream, lambda text: masked(text, self.spellings()))

    def spellings(self) -> list[str]:
        """Return each secret in the forms in which a program may print it, the longest first."""
        return list(_spellings(frozenset(self._known())))

    def _known(self) -> set[str]:
        return {*self.stand_ins, *self.in_dotenv, *in_environment()}


def mask_variables() -> None:
    """Hide those that the user's code sets in this process. The supervisor hides the rest."""
    for stream in (sys.stdout, sys.stderr):
        if "write" not in vars(stream):
            _filter(stream, lambda text: without_known(text, Secrets().spellings()))


def _filter(stream: TextIO, convert: Callable[[str], str]) -> None:
    write = stream.write
    stream.write = lambda text: write(convert(text))  # type: ignore[method-assign]


@lru_cache(8)
def _spellings(secrets: frozenset[str]) -> list[str]:
    parts = {part for each in secrets for part in logins_in(each)}
    parts |= {line for each in secrets for line in each.splitlines() if len(line) > 40}
    forms = {
        form
        for each in secrets | parts
        if len(each) >= _SHORTEST
        for form in (
            each,
            repr(each)[1:-1],
            json.dumps(each)[1:-1],
            quote(each, "", None, "replace"),
            quote_plus(each, "", None, "replace"),
            unquote(each),
            base64.b64encode(each.encode(errors="replace")).decode(),
        )
    }
    return sorted((it for it in forms if len(it) >= _SHORTEST), key=len, reverse=True)


def without_known(text: str, spellings: Iterable[str]) -> str:
    for spelling in spellings:
        text = text.replace(spelling, "[hidden]")
    return text


def masked(text: str, spellings: Iterable[str], before: str = "") -> str:
    """Hide the known secrets, and those that show by their form. `before` is the line's start."""
    text = without_known(text, spellings)
    return without_found(text, secrets_in(before + text), anywhere_from=_SHORTEST_UNNAMED)


def without_found(text: str, secrets: Iterable[str], anywhere_from: float = math.inf) -> str:
    """Hide each secret where it is not part of a longer word, or anywhere if it is that long."""
    for secret in sorted(secrets, key=len, reverse=True):
        form = "{}" if len(secret) >= anywhere_from else r"(?<![^\W_]){}(?![^\W_])"
        text = re.sub(form.format(re.escape(secret)), "[hidden]", text)
    return text


def _references() -> dict[str, str]:
    return {value: f"${{oc.env:{name}}}" for value, name in secret_variables().items()}


def _distinct(secrets: Iterable[str]) -> list[str]:
    """Return those that no other text holds by chance."""
    return [it for it in secrets if len(it) >= _SHORTEST and not is_a_word(it)]


def _has(text: str, secrets: Collection[str]) -> bool:
    return any(it in text if len(it) >= _SHORTEST_UNNAMED else it == text for it in secrets)


def _swap(text: str, replacements: dict[str, str], shortest: int = 1) -> str:
    found = [each for each in replacements if len(each) >= shortest and each in text]
    pattern = "|".join(map(re.escape, sorted(found, key=len, reverse=True)))
    return re.sub(pattern, lambda match: replacements[match[0]], text) if found else text


def find_secrets(
    values: dict[str, Any], as_written: dict[str, Any], origins: Origins, folders: Iterable[Path]
) -> Secrets:
    """`as_written` has the same values before their interpolations were resolved.

    `folders` are those of the config's files.
    """
    written = {key: str(value) for key, value in leaves(as_written)}
    resolved = dict(leaves(values))
    in_dotenv = in_dotenv_files([Path(), *folders])
    known = _distinct(in_dotenv | in_environment())
    stand_ins = {}
    for key, text in written.items():
        for name in _VARIABLE.findall(text):
            value = os.environ.get(name, "")
            by_name = value and is_secret_variable(name) and not is_a_path(value)
            by_place = value in logins_in(str(resolved.get(key)))
            if by_name or by_place or is_secret(key, value) or _has(value, known):
                stand_ins[value] = f"${{oc.env:{name}}}"
    for secret, reference in _references().items():  # which the shell may have put in
        if any(secret in value for value in resolved.values() if isinstance(value, str)):
            stand_ins.setdefault(secret, reference)

    def is_interpolated(key: str) -> bool:
        return "${" in written.get(key, "${")  # or it lies inside a node that is

    named = {
        key: str(origins.as_typed(key, value))
        for key, value in resolved.items()
        if is_secret(_meaning(key, resolved), value) or _has(_swap(str(value), stand_ins), known)
    }
    for key in sorted(named, key=is_interpolated):
        kept = _swap(named[key], stand_ins)
        if not is_interpolated(key) or kept == named[key] or secrets_in(kept) or _has(kept, known):
            stand_ins.setdefault(named[key], f"<hidden:{key}>")
    by_key = {}
    for key, value in resolved.items():
        text = named.get(key, value)
        shortest = 1 if key in named or is_interpolated(key) else _SHORTEST_UNNAMED
        if isinstance(text, str) and (kept := _swap(text, stand_ins, shortest)) != text:
            by_key[key] = kept
    return Secrets(stand_ins, by_key, in_dotenv=in_dotenv)


def _meaning(key: str, values: Mapping[str, Any]) -> str:
    """Name an item of a list, as in `[--token, VALUE]` and `auth: [USER, PASSWORD]`."""
    parent, _, index = key.rpartition(".")
    flag, equals, _ = str(values[key]).partition("=")
    if parent == "script.command" and equals:  # `--token=VALUE`, or Hydra's `hub.token=VALUE`
        return f"{parent}.{flag}"
    if not index.isdecimal() or str(values[key]).startswith("--"):
        return key
    if (before := str(values.get(f"{parent}.{int(index) - 1}"))).startswith("--"):
        return f"{parent}.{before}"
    return f"{parent}.password" if key.endswith("auth.1") else key
