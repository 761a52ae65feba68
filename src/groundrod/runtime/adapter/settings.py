"""All that the adapter knows of a run's config."""

from dataclasses import dataclass
from pathlib import Path

from ..common.config.origins import Origins
from ..common.config.secrets import Secrets
from ..common.config.settings import RunSettings
from ..common.planning.plan import Plan
from ..parallel.rounds import Step


@dataclass(frozen=True)
class Settings:
    plan: Plan
    run: RunSettings
    secrets: Secrets
    origins: Origins  # for messages
    described: str  # as a checkpoint keeps the settings, so that a resume sees what has changed
    splits_data: bool
    saves: bool
    logs: bool
    draws_bar: bool
    # A script has its own loggers and folders, which stay first, and may catch its errors.
    in_a_script: bool = False
    initial_weights: Path | None = None
    step: Step | None = None  # in place of the one that the devices or a checkpoint give
