"""A sweep file's `program` and `command`: what they run, and with which words in each trial."""

import hashlib
import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from ...common.config.config import as_overrides
from ...common.config.secrets import Secrets
from ...common.config.sections import SCRIPT, WANDB_CONFIG
from ...common.config.settings import SETTINGS
from ...common.config.tree import with_literals
from ...common.errors import Refusal, suggest
from ...common.project import PACKAGE, SOURCE, short_path
from ...common.storage.atomic_write import write_text

USUAL = ["${env}", "${interpreter}", "${program}", "${args}"]
_AS_SETTINGS = ("${args}", "${args_no_hyphens}")
_JSON_FILE = "${args_json_file}"
_SPELLINGS: dict[str, Callable[[str, Any], list[str]]] = {
    "${args}": lambda key, value: [f"--{key}={value}"],
    "${args_no_hyphens}": lambda key, value: [f"{key}={value}"],
    "${args_no_equals}": lambda key, value: [f"--{key}", str(value)],
    "${args_append_hydra}": lambda key, value: [f"+{key}={value}"],
    "${args_override_hydra}": lambda key, value: [f"++{key}={value}"],
    "${args_no_boolean_flags}": lambda key, value: (
        [f"--{key}"] * value if isinstance(value, bool) else [f"--{key}={value}"]
    ),
}
_MACROS = (*_SPELLINGS, "${args_json}", _JSON_FILE)
# What may stand before a script, since it only finds a Python or sets a variable.
_STARTER = re.compile(
    r"\$\{(env|interpreter)\}|(.*[/\\])?(env|python[\d.]*(\.exe)?)|uv|poetry|run|-u|\w+=.*"
)
_OUR_MODULES = (PACKAGE, f"{PACKAGE}.cli", f"{PACKAGE}.__main__")
_OUR_FILES = (SOURCE, SOURCE / "cli.py", SOURCE / "__main__.py")
_FORMS = (
    f'command: ["${{env}}", "${{interpreter}}", -m, {PACKAGE}, train, CONFIG, '
    '"${args_no_hyphens}"], or for a script, program: train.py and no command'
)

Paths = Mapping[str, Sequence[str]]  # for each parameter, the names under which it is nested


@dataclass(frozen=True)
class Command:
    environment: dict[str, str]
    settings: list[str]  # the words for `train`, up to any `--`
    script: list[str]  # with its macros
    sets_ours: bool  # whether a macro stands among the settings

    @classmethod
    def of_train(cls, words: Sequence[str]) -> "Command":
        """Read a command that calls `train`, in whichever way."""
        start = words.index("train") if "train" in words else len(words)
        end = words.index("--", start) if "--" in words[start:] else len(words)
        own, script = words[start + 1 : end], [*words[end + 1 :]]
        settings = [word for word in own if word not in _AS_SETTINGS]
        if not script and len(settings) == len(own):
            problem = "command must be a list that runs a script, or train with ${args}"
            raise Refusal(problem, _FORMS)
        return cls(_variables(words[:start]), settings, _checked(script), len(settings) < len(own))

    @classmethod
    def of_script(cls, words: Sequence[str], start: int) -> "Command":
        for word in (it for it in words[:start] if not _STARTER.fullmatch(it)):
            raise Refusal(
                f"command starts its script through {word}, which a local sweep can't do",
                f'command: ["${{env}}", "${{interpreter}}", -m, {PACKAGE}, train, '
                'trainer.devices=2, --, train.py, "${args}"], with the settings that you need',
            )
        return cls(_variables(words[:start]), [], _checked([*words[start:]]), False)

    @property
    def identity(self) -> list[object]:
        return [*self.settings, *([self.script, self.sets_ours] if self.script else [])]

    @property
    def has_a_macro(self) -> bool:
        """Whether the script gets parameters among its words."""
        return any(word in _MACROS for word in self.script)

    def is_ours(self, parameter: str) -> bool:
        return not self.script or (self.sets_ours and looks_like_ours(parameter))

    def words(self, chosen: Mapping[str, Any], paths: Paths, folder: Path) -> list[str]:
        """Return a trial's words that follow those which all trials have."""
        words = as_overrides({key: it for key, it in chosen.items() if self.is_ours(key)})
        if not self.script:
            return words
        if values := self._scripts_values(chosen, paths):
            words += as_overrides({f"{SCRIPT}.{WANDB_CONFIG}": with_literals(values)})
        return [*words, "--", *(it for word in self.script for it in _filled(word, values, folder))]

    def write_files(self, chosen: Mapping[str, Any], paths: Paths, folder: Path) -> None:
        if _JSON_FILE in self.script:
            values = self._scripts_values(chosen, paths)
            write_text(_json_file(values, folder), json.dumps(values))

    def _scripts_values(self, chosen: Mapping[str, Any], paths: Paths) -> dict[str, Any]:
        """Nest them as the file does. W&B passes such a group as one value."""
        values: dict[str, Any] = {}
        for key in (it for it in chosen if not self.is_ours(it)):
            node = values
            for name in paths[key][:-1]:
                node = node.setdefault(name, {})
            node[paths[key][-1]] = chosen[key]
        return values


def looks_like_ours(parameter: str) -> bool:
    section, dot, _ = parameter.partition(".")
    return bool(dot) and section in (*SETTINGS, "trainer")


def script_in(words: Sequence[str], program: str | None) -> int | None:
    """Return where the words of a script begin, unless this project's own command comes first."""
    for place, word in enumerate(words):
        if word == "-m" and words[place + 1 :]:
            return None if words[place + 1] in _OUR_MODULES else place
        if word == PACKAGE or Path(word).resolve() in _OUR_FILES:
            return None
        if word == program or (word.endswith(".py") and "=" not in word):
            return place
        if word == "train":
            return None
    return None


def exists(script: Sequence[str]) -> bool:
    if script[0] != "-m":
        return Path(script[0]).expanduser().is_file()
    top = script[1].partition(".")[0]
    return Path(top).is_dir() or Path(f"{top}.py").is_file() or bool(top and find_spec(top))


def _variables(words: Sequence[str]) -> dict[str, str]:
    return dict(word.split("=", 1) for word in words if re.match(r"\w+=", word))


def _checked(script: list[str]) -> list[str]:
    script = script[1:] if script[:1] == ["${interpreter}"] else script
    for word in script:
        if re.fullmatch(r"\$\{\w+\}", word) and word not in _MACROS:
            raise Refusal(f"command has the unknown macro {word}", suggest(word, _MACROS))
    return script


def _filled(word: str, values: dict[str, Any], folder: Path) -> Iterator[str]:
    if word in _SPELLINGS:
        yield from (it for key, value in values.items() for it in _SPELLINGS[word](key, value))
    elif word == _JSON_FILE:
        yield short_path(_json_file(values, folder))
    else:
        yield json.dumps(values) if word in _MACROS else word


def _json_file(values: dict[str, Any], folder: Path) -> Path:
    if Secrets().without(values) != values:
        problem = f"{_JSON_FILE} would keep a secret among the parameters in {short_path(folder)}."
        raise Refusal(problem, "reading the secret from a variable in the script")
    return folder / f"args-{hashlib.sha256(json.dumps(values).encode()).hexdigest()[:8]}.json"
