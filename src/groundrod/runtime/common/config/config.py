"""A checked config, and the two places that it can come from: a command, or a run folder."""

import json
import os
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel

from ..errors import Refusal, UnknownConfig, suggest
from ..frozen_code import is_file
from ..project import CONFIGS, short_path
from . import trust
from .merge import merge
from .origins import Origin, Origins
from .script import command_in, script_file
from .script_words import split_script
from .secret_forms import logins_in
from .secrets import Secrets
from .sections import CLASS_PATH, SCRIPT, SECTIONS, WANDB_CONFIG
from .settings import SETTINGS, HogwildSettings, RunSettings, SlurmSettings, WandbSettings
from .signatures import Signature, check_value, section
from .stored_file import is_a_runs_own, paths_into_run, read_whole, resolvable
from .trainer_keys import check_trainer_keys
from .tree import leaves, with_values
from .yaml_reader import Document, read_file

_DEFAULT_CONFIGS = ("mnist", "a3c_cartpole", "starter")

Settings = TypeVar("Settings", bound=BaseModel)


@dataclass(frozen=True)
class Source:
    """What a config was read from."""

    path: Path
    arguments: tuple[str, ...]  # the command as typed, for messages that suggest another
    modules: tuple[Path, ...]  # the experiment files' folders, where the user's modules may lie
    stored: bool = False  # whether `path` is in a run folder
    trusted: bool = True  # false for a run from elsewhere, until the user has consented
    # The variables that each key of a run's config.yaml reads, which needs that consent too.
    lookups: Mapping[str, Sequence[str]] = field(default_factory=dict, hash=False)
    saved_code: bool = False  # whether the user's modules come from the run's copy


@dataclass(frozen=True)
class Config:
    # The keys of these six are arguments of classes, so only a process with torch can check them.
    model: dict[str, Any]
    data: dict[str, Any]  # empty if the module loads its own
    callbacks: dict[str, Any]
    trainer: dict[str, Any]
    optimizer: dict[str, Any]  # these two are empty if the module configures its own
    lr_scheduler: dict[str, Any]

    vars: dict[str, Any]
    hogwild: HogwildSettings
    run: RunSettings
    slurm: SlurmSettings
    wandb: WandbSettings

    source: Source
    origins: Origins
    secrets: Secrets
    # The keys that need consent in a run from elsewhere. The check of the targets fills this in.
    free_targets: list[str] = field(default_factory=list)
    script: tuple[str, ...] = ()  # the words after `python`, if a script builds the Trainer
    wandb_config: dict[str, Any] = field(default_factory=dict)  # a sweep's, for that script

    def stored_values(self) -> dict[str, Any]:
        """Return the values with stand-ins for the secrets."""
        values: dict[str, Any] = with_values(self.to_dict(), self.secrets.by_key)
        return values

    def file_values(self) -> dict[str, Any]:
        """Return what config.yaml holds. A secret that is there already would be lost otherwise."""
        hidden = {k: v for k, v in self.secrets.by_key.items() if k not in self.secrets.on_file}
        values: dict[str, Any] = with_values(self.to_dict(), hidden)
        return values

    def to_dict(self) -> dict[str, Any]:
        optimizing = {"optimizer": self.optimizer, "lr_scheduler": self.lr_scheduler}
        swept = {WANDB_CONFIG: self.wandb_config} if self.wandb_config else {}
        return {
            **({"vars": self.vars} if self.vars else {}),
            **({SCRIPT: {"command": list(self.script), **swept}} if self.script else {}),
            "model": self.model,
            "data": self.data or None,
            "callbacks": self.callbacks,
            "trainer": self.trainer,
            **{name: node for name, node in optimizing.items() if node},
            "hogwild": self.hogwild.model_dump(),
            "run": self.run.model_dump(),
            **({"slurm": asked} if (asked := self.slurm.model_dump(exclude_defaults=True)) else {}),
            "wandb": self.wandb.model_dump(),
        }


def load_config(arguments: Sequence[str], places: Mapping[str, str] | None = None) -> Config:
    """Read the config of a new run. `arguments` is `[CONFIG] [key=value ...] [-- SCRIPT ...]`.

    `places` says where a word was written, if that was not on the command line.
    """
    settings, script = split_script(arguments)
    name, overrides = split_name(settings)
    places = places or {}
    if script is not None:
        if name is not None:
            raise Refusal(f"a run has a config or a script, but this has {name} and a script.")
        source = Source(script_file(script), ("train", *arguments), (Path.cwd(),))
        return _load(source, overrides, None, places, script)
    path = _find(name, places.get(name or ""))
    # What an earlier run kept in its folder, the new one keeps in its own.
    inside = paths_into_run(read_file(path).values) if is_a_runs_own(path) else {}
    moved = [f"{key}=${{run.dir}}{rest}" for key, rest in inside.items()]
    source = Source(path, ("train", *arguments), (path.parent,))
    config = _load(source, [*moved, *overrides], None, places)
    if inside and config.run.dir is None:
        problem = (
            f"{next(iter(inside))} lies in the run's folder, so the new run needs a named one."
        )
        raise Refusal(problem, "run.dir=FOLDER")
    return config


def load_stored_config(
    command: str,
    file: Path,
    modules: Sequence[Path] | None,
    overrides: Sequence[str],
    secret_keys: Collection[str] = (),
    consent: bool = False,
) -> Config:
    """Read a run's own config.yaml. It is data: only its secrets are looked up."""
    arguments = (command, short_path(file.parent), *overrides)
    document = read_whole(file)
    trusted = consent or trust.is_own(document.values)
    stored, lookups = resolvable(document, file, secret_keys, trusted)
    source = Source(file, arguments, tuple(modules or ()), True, trusted, lookups)
    return _load(source, overrides, stored, {})


def split_name(arguments: Sequence[str]) -> tuple[str | None, Sequence[str]]:
    """Split a command's words into the name of a config or run, if any, and the overrides."""
    if arguments and (
        "=" not in arguments[0]
        or any(os.path.exists(Path(folder, arguments[0])) for folder in ("", "runs"))  # noqa: PTH110
    ):
        return arguments[0], arguments[1:]
    return None, arguments


def as_overrides(settings: Mapping[str, object]) -> list[str]:
    """Spell settings as the command line takes them."""
    return [
        f"{key}={os.fspath(value)}"
        if isinstance(value, str | os.PathLike) and value != "None"
        else f"{key}={json.dumps(value, ensure_ascii=False, default=str)}"
        for key, value in settings.items()
    ]


def _find(name: str | None, place: str | None) -> Path:
    shipped = {p.stem: p for p in sorted(CONFIGS.glob("*.y*ml")) if p.stem != "base"}
    if name is None:
        name = next((each for each in (*_DEFAULT_CONFIGS, *shipped) if each in shipped), "mnist")
    if name in shipped:
        return shipped[name]
    for path in (Path(name).expanduser(), CONFIGS / name, CONFIGS / f"{name}.yaml"):
        if is_file(path):
            return path.absolute()
    label = f"{name} ({place})" if place else name
    raise UnknownConfig(
        f"there is no config named {label}, nor such a file. {suggest(name, shipped)}"
    )


def _load(
    source: Source,
    overrides: Sequence[str],
    stored: Document | None,
    places: Mapping[str, str],
    script: Sequence[str] = (),
) -> Config:
    merged, secrets, folders = merge(source.path, overrides, stored, places, script)
    origins = merged.origins
    secrets = _placed(secrets, merged, stored)
    if not merged.values.get("data"):  # `data=false` and `data=null` both mean none
        merged.values["data"] = None
    for key in ("optimizer", "lr_scheduler"):  # LightningCLI's short form, `optimizer: Adam`
        if isinstance(merged.values.get(key), str):
            merged.values[key] = {CLASS_PATH: merged.values[key]}
    sections = {key: section(origins, key, merged.values.get(key)) for key in SECTIONS}
    check_trainer_keys(origins, sections["trainer"])

    def checked(key: str, kind: type[Settings]) -> Settings:
        types = {name: it.rebuild_annotation() for name, it in kind.model_fields.items()}
        given = sections[key]
        Signature(kind.__name__, types, [], takes_any=False).check_names(origins, key, given)
        return kind(
            **{n: check_value(origins, f"{key}.{n}", types[n], value) for n, value in given.items()}
        )

    return Config(
        model=sections["model"],
        data=sections["data"],
        callbacks=sections["callbacks"],
        trainer=sections["trainer"],
        optimizer=sections["optimizer"],
        lr_scheduler=sections["lr_scheduler"],
        vars=sections["vars"],
        hogwild=checked("hogwild", HogwildSettings),
        run=checked("run", RunSettings),
        slurm=checked("slurm", SlurmSettings),
        wandb=checked("wandb", WandbSettings),
        source=replace(
            source,
            arguments=secrets.in_arguments(source.arguments),
            modules=tuple(dict.fromkeys([*source.modules, *reversed(folders)])),
        ),
        origins=origins,
        secrets=secrets,
        script=command_in(sections, origins),
        wandb_config=sections[SCRIPT].get(WANDB_CONFIG, {}),
    )


def _placed(secrets: Secrets, merged: Document, stored: Document | None) -> Secrets:
    """Refuse a secret in a setting that becomes public, and note those that are on file."""
    values, on_file = dict(leaves(merged.values)), dict(leaves(stored.values if stored else {}))
    if (api_key := os.environ.get("WANDB_API_KEY")) and api_key in str(values):
        raise Refusal("the config holds your W&B API key, which W&B reads by itself.")
    by_key = dict(secrets.by_key)
    for key in secrets.by_key:
        if key.partition(".")[0] in SETTINGS:
            typed = merged.origins.get(key, Origin("")).text or ""
            if "${" in typed or (not stored and logins_in(typed)):
                raise Refusal(f"{merged.origins.label(key)} would show a secret to everyone.")
            del by_key[key]  # it only has the same words as one
    plain = frozenset(key for key in by_key if on_file.get(key) == values[key])
    return replace(secrets, by_key=by_key, on_file=plain)
