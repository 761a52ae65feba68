"""The places where a job of `check`, `tune` or `replay` departs from a run."""

from typing import Any

from lightning.pytorch import Trainer

from ..adapter.checkpointing.users_files import UsersFiles
from ..adapter.settings import Settings
from ..common.config.config import Config
from ..common.planning.facts import Facts
from ..common.planning.plan import Plan
from ..common.storage.run_folder import RunFolder
from .planner import plan_for, request_of
from .probes.gpu_link import with_working_link


class Variation:
    """This base departs nowhere."""

    is_a_run = True  # else a script ends with its first fit, which starts at the beginning
    tests = True  # whether a config's test follows

    def before_import(self) -> None: ...

    def plan(self, config: Config, facts: Facts | None = None) -> Plan:
        return plan_for(config, facts)

    def with_working_link(self, plan: Plan, config: Config) -> Plan:
        return with_working_link(plan, request_of(config))

    def adapt(self, config: Config) -> Config:
        """Return the config from which the Trainer is made."""
        return config

    def after_building(self, config: Config, sent: dict[str, Any]) -> None:
        """`sent` is what would go to ranks that are spawned."""

    def settings(self, settings: Settings) -> Settings:
        return settings

    def files(self, folder: RunFolder) -> UsersFiles:
        return UsersFiles(folder)

    def after_attaching(self, trainer: Trainer) -> None: ...
