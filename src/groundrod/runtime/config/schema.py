"""The types of this project's own keys. Their defaults are in configs/base.yaml."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import Field, PositiveFloat, PositiveInt

from ..errors import Refusal
from .layers import Config, load
from .signatures import Signature, check_value, section

Text = Annotated[str, Field(min_length=1)]


@dataclass(frozen=True)
class RunSettings:
    dir: Text | None
    seed: int
    monitor: Text | None
    mode: Literal["min", "max"]
    threads: Literal["auto"] | PositiveInt
    compile: Literal["default", "reduce-overhead", "max-autotune"] | bool
    cpus: Literal["auto"] | PositiveInt
    tensorboard: bool
    resume: Literal["never", "auto"]
    init_from: Text | None
    checkpoint_every: PositiveFloat | None
    stall_timeout: PositiveFloat | None


@dataclass(frozen=True)
class HogwildSettings:
    replicas: Literal["auto"] | bool
    optimizer_state: Literal["auto", "shared", "private"]
    start_method: Literal["auto", "spawn", "fork"]


@dataclass(frozen=True)
class WandbSettings:
    mode: Literal["auto", "online", "offline", "disabled", "dryrun"]  # W&B's old word for offline
    project: Annotated[str, Field(pattern=r"^[^/\\#?%:]{1,128}$")] | None
    entity: str | None
    name: str | None
    group: str | None
    tags: list[Annotated[str, Field(min_length=1, max_length=64)]] | str  # or "a,b"
    log_model: bool


_SCHEMAS: dict[str, type[Any]] = {
    "hogwild": HogwildSettings,
    "run": RunSettings,
    "wandb": WandbSettings,
}


def load_checked(arguments: Sequence[str]) -> Config:
    return checked(load(arguments))


def checked(config: Config) -> Config:
    """Check all that can be checked without importing torch."""
    for key, schema in _SCHEMAS.items():
        signature = Signature.of(schema)
        given = section(config, key, config.values[key])
        signature.check_names(config, key, given)
        for name, value in given.items():
            given[name] = check_value(config, f"{key}.{name}", signature.types[name], value)
    if (secret := os.environ.get("WANDB_API_KEY")) and secret in str(config.values):
        raise Refusal("the config holds your W&B API key, and would be saved in the run folder.")
    return config
