"""Merge base.yaml, an experiment file, WANDB_* variables and the command line, in that order."""

import os
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, cast

from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from ..errors import Refusal, suggest
from ..project import CONFIGS, short_path
from .reading import MAX_DEPTH, MAX_VALUES, Origin, Parser, parse_scalar, read_file

SECTIONS = ("model", "data", "callbacks", "trainer", "hogwild", "run", "wandb")
_DEFAULTS = ("mnist", "a3c_cartpole", "starter")
_KEY = re.compile(r"\w[\w-]*(\.[\w-]+)*")
_WANDB_VARIABLES = {
    "WANDB_MODE": "wandb.mode",
    "WANDB_PROJECT": "wandb.project",
    "WANDB_ENTITY": "wandb.entity",
    "WANDB_NAME": "wandb.name",
    "WANDB_RUN_GROUP": "wandb.group",
    "WANDB_TAGS": "wandb.tags",
}


@dataclass
class Config:
    path: Path
    arguments: list[str]  # the command as typed, for messages that suggest another
    stored: bool = False  # read from a run folder
    beside: Path | None = None  # the folder of the experiment file, where modules may lie
    values: dict[str, Any] = field(default_factory=dict)
    origins: dict[str, Origin] = field(default_factory=dict)

    def label(self, key: str) -> str:
        """The key with the place that set it, or that set its nearest parent."""
        known = key
        while known not in self.origins and "." in known:
            known = known.rpartition(".")[0]
        name = key if key.isprintable() else ascii(key)
        return f"{name} ({self.origins[known].where})" if known in self.origins else name

    def as_typed(self, key: str, value: Any) -> Any:
        """`value` with each scalar replaced by the text that it was parsed from."""
        origin = self.origins.get(key)
        if origin and origin.text is not None and "${" not in origin.text:
            return origin.text
        return self.items_as_typed(key, value)

    def items_as_typed(self, key: str, value: Any) -> Any:
        """Keeps a list or mapping that was typed as one word, such as `[2024, x]`."""
        if isinstance(value, list):
            return [self.as_typed(f"{key}.{i}", item) for i, item in enumerate(value)]
        if isinstance(value, dict):
            return {name: self.as_typed(f"{key}.{name}", item) for name, item in value.items()}
        return value if value is None else str(value)


def load(arguments: Sequence[str]) -> Config:
    """`arguments` is `[CONFIG] [key=value ...]`."""
    name, overrides = split_name(arguments)
    path = find(name)
    return _merge(Config(path, ["train", *arguments], beside=path.parent), overrides)


def load_stored(command: str, run: Path, beside: Path | None, overrides: Sequence[str]) -> Config:
    """A run's own settings. They are data: nothing in them is interpolated."""
    arguments = [command, short_path(run), *overrides]
    return _merge(Config(run / "config.yaml", arguments, True, beside), overrides)


def split_name(arguments: Sequence[str]) -> tuple[str | None, Sequence[str]]:
    if arguments and ("=" not in arguments[0] or os.path.exists(arguments[0])):  # noqa: PTH110
        return arguments[0], arguments[1:]
    return None, arguments


def _literal(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _literal(item) for name, item in value.items()}
    if isinstance(value, list):
        return [_literal(item) for item in value]
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", value) if isinstance(value, str) else value


def _merge(config: Config, overrides: Sequence[str]) -> Config:
    path = config.path
    merged = OmegaConf.create()
    try:
        for file in (CONFIGS / "base.yaml", path):
            layer = read_file(file)
            config.origins |= layer.origins
            values = _literal(layer.values) if config.stored and file is path else layer.values
            for section, value in values.items():
                _check_section(config, str(section))
                if value is not None:
                    merged = cast(DictConfig, OmegaConf.merge(merged, {section: value}))
        for variable, key in _WANDB_VARIABLES.items():
            # A stored run keeps its name and place in W&B.
            if (text := os.environ.get(variable)) and (key == "wandb.mode" or not config.stored):
                _override(config, merged, key, text, variable)
        for override in overrides:
            _override(config, merged, *_split(override), "command line")
        _check_growth(config)
        resolved = OmegaConf.to_container(merged, resolve=True, throw_on_missing=True)
    except OmegaConfBaseException as error:
        where = config.label(error.full_key) if error.full_key else path.name
        raise Refusal(f"{where}: {str(error).splitlines()[0]}.") from None
    config.values = dict.fromkeys(SECTIONS) | cast(dict[str, Any], resolved)
    return config


def find(name: str | None) -> Path:
    shipped = {p.stem: p for p in sorted(CONFIGS.glob("*.y*ml")) if p.stem != "base"}
    if name is None:
        name = next((known for known in (*_DEFAULTS, *shipped) if known in shipped), "mnist")
    if name in shipped:
        return shipped[name]
    for path in (Path(name).expanduser(), CONFIGS / name, CONFIGS / f"{name}.yaml"):
        with suppress(OSError):
            if path.is_file():
                return path.absolute()
    raise Refusal(f"there is no config named {name}, nor such a file. {suggest(name, shipped)}")


def _check_growth(config: Config) -> None:
    """Interpolations that quote each other can multiply as aliases do."""
    texts = {key: origin.text or "" for key, origin in config.origins.items()}
    # By its last name alone, which covers relative references and errs towards counting more.
    quoted = {
        key: re.findall(r"([\w-]+)\]?\s*}", text) for key, text in texts.items() if "${" in text
    }
    lookups = 0

    def follow(key: str, chain: frozenset[str]) -> None:
        nonlocal lookups
        for name in quoted[key]:
            lookups += 1
            if lookups > MAX_VALUES or len(chain) > MAX_DEPTH:
                raise Refusal(f"{config.label(key)}: too large with its interpolations expanded.")
            for other in quoted.keys() - chain:
                if name in other.split(".") and quoted[other] != quoted[key]:
                    follow(other, chain | {other})

    for key in quoted:
        follow(key, frozenset([key]))


def _split(override: str) -> tuple[str, str]:
    key, equals, text = override.partition("=")
    if not equals or not _KEY.fullmatch(key):
        raise Refusal(
            f"{override!r} (command line) is not a setting. Settings follow the config's name.",
            "key=value, such as trainer.max_epochs=1",
        )
    return key, text


def _check_section(config: Config, key: str) -> None:
    if key in SECTIONS:
        return
    if key.partition(".")[0] in SECTIONS:
        raise Refusal(f"{config.label(key)}: in a file, indent a key under its section.")
    inner = [known for known in config.origins if known.partition(".")[2] == key]
    hint = f"Did you mean {inner[0]}?" if inner else suggest(key, SECTIONS)
    raise Refusal(f"unknown key {config.label(key)}. {hint}")


def _override(config: Config, merged: DictConfig, key: str, text: str, where: str) -> None:
    value = parse_scalar(text)
    if len(text) > 1 and text[0] == text[-1] and text[0] in "'\"":
        value = text = text[1:-1]
    elif text.startswith(("[", "{")):
        parser = Parser(text, where)
        with suppress(Refusal):  # then it is text, such as the name "[draft] wide"
            value = parser.parse(key)
            config.origins |= parser.origins
    parts = key.split(".")
    for length in range(1, len(parts)):
        parent = ".".join(parts[:length])
        config.origins[parent] = Origin(config.origins.get(parent, Origin(where)).where)
    config.origins[key] = Origin(where, text)
    _check_section(config, parts[0])
    OmegaConf.update(merged, key, value)
