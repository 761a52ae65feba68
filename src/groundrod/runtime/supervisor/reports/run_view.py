"""A run as the tables and pages see it: its status, its settings and its scores."""

import json
import math
import re
from collections.abc import Collection, Iterator, Sequence
from functools import cached_property
from typing import Any, NamedTuple

from ...common.config.secrets import Secrets
from ...common.config.sections import SCRIPT, WANDB_CONFIG
from ...common.config.stored_file import read_whole
from ...common.project import short_path
from ...common.storage.metrics_file import MetricsFile
from ...common.storage.run_folder import RunFolder
from .goals import Goal, declared_directions, goal_of

# These say where a run is kept and how it was started, and not what it is.
_BOOKKEEPING = ("run.dir", "run.resume", "run.remote", "run.cpus", "wandb.name", "wandb.group")
_WITHOUT_EFFECT = (*_BOOKKEEPING, "wandb.", "slurm.", "run.stall_timeout", "run.checkpoint_")
_A_FLAG = re.compile(r"--?[^\d.]")
_A_KEY = re.compile(r"[+~]*\w[\w./@-]*=[^,=]")  # as Hydra takes it
_A_SETTING = re.compile(r"""(?<=[\s'"])(\w+\.[\w.-]+)=([^\s'"]*)""")


class Score(NamedTuple):
    value: float
    step: int | None  # None for a last value


class Argument(NamedTuple):
    """A word of a script's command is its `start`, such as `--lr=`, and its `value`."""

    name: str
    start: str
    value: str | None  # None for a flag alone


class RunView:
    def __init__(self, folder: RunFolder) -> None:
        """Raises Refusal if the run's summary or config can't be read."""
        self.folder, self.name = folder, short_path(folder.path)
        self.summary = folder.read_summary()
        self._values = read_whole(folder.config, quickly=True).values
        self.directions = declared_directions(self._values)

    @cached_property
    def status(self) -> str:
        killed = self.summary.status == "running" and not self.folder.is_locked()
        return "killed" if killed else self.summary.status

    @cached_property
    def settings(self) -> dict[str, Any]:
        """The config by dotted keys. That of a first-release run may hold secrets."""
        return settings_of(self._values)

    @cached_property
    def resumed_with(self) -> list[str]:
        """The settings and files that a later launch had otherwise, so that the run mixes both."""
        summary = self.summary
        first = set(_A_SETTING.findall(summary.command or ""))
        later = (it for each in summary.resumes for it in _A_SETTING.findall(each.command or ""))
        keys = {it[0] for it in later if it not in first} - set(summary.secrets)
        return sorted(it for it in keys if not it.startswith(_WITHOUT_EFFECT)) + summary.edited

    @cached_property
    def patch(self) -> bytes:
        return self.folder.patch.read_bytes() if self.folder.patch.is_file() else b""

    @cached_property
    def goal(self) -> Goal | None:
        """The monitor. A run without one is tested with its last weights, so last values count."""
        if isinstance(monitor := self.settings.get("run.monitor"), str):
            return goal_of(monitor, self.directions)
        names = [it for it in self.summary.last_values if goal_of(it, self.directions).direction]
        names.sort(key=lambda name: (not name.startswith(("val", "eval")), "test" not in name))
        return Goal(names[0], None) if names else None

    def recorded_score(self, goal: Goal) -> Score | None:
        """Return the score, if summary.json has it."""
        if goal.direction is None:
            last = self.summary.metrics.get(goal.metric, math.nan)
            return Score(last, None) if math.isfinite(last) else None
        best = self.summary.best
        if best and goal == self.goal and best.metric == goal.metric:
            return Score(best.value, best.step)
        return None

    def score(self, goal: Goal) -> Score | None:
        """Return the best finite value. Raises Refusal if metrics.csv is needed, and damaged."""
        if (recorded := self.recorded_score(goal)) or goal.direction is None:
            return recorded
        steps, values = MetricsFile(self.folder.metrics).values(goal.metric)
        choose = min if goal.direction == "min" else max
        best = choose(filter(math.isfinite, values), default=None)
        return None if best is None else Score(best, steps[values.index(best)])


def settings_of(values: dict[str, Any]) -> dict[str, Any]:
    flat = dict(_flat({key: it for key, it in values.items() if key != SCRIPT}))
    if isinstance(script := values.get(SCRIPT), dict) and script.get("command"):
        flat.pop("data", None)
        flat = _scripts_settings(script, {*flat, SCRIPT}) | flat
    inside = tuple(f"{flat.get('run.dir')}{slash}" for slash in "/\\")
    return {
        key: "${run.dir}/" + value.removeprefix(inside[0]).removeprefix(inside[1])
        if isinstance(value, str) and value.startswith(inside)
        else value
        for key, value in flat.items()
        if key not in _BOOKKEEPING
    }


def named_arguments(
    command: Sequence[str], ours: Collection[str]
) -> tuple[Sequence[str], list[Argument]]:
    """Split off the script, and name each further word by its flag or key, or else by its place.

    A name that is among `ours`, as Hydra's `trainer.max_epochs` may be, gets `script.` before it.
    """
    size, flag, found = 2 if command[0] == "-m" else 1, None, []
    for place, word in enumerate(command[size:], 1):
        name, equals, value = word.partition("=")
        if equals and (_A_FLAG.match(word) or _A_KEY.match(word)):
            found.append(Argument(f"{SCRIPT}.{name}" if name in ours else name, f"{name}=", value))
            flag = None
        elif _A_FLAG.match(word):
            found.append(Argument(flag := word, word, None))
        else:
            found.append(Argument(flag or f"argument {place}", "", word))
    return command[:size], found


def _scripts_settings(script: dict[str, Any], ours: Collection[str]) -> dict[str, Any]:
    program, arguments = named_arguments([*map(str, script["command"])], ours)
    values: dict[str, list[str]] = {SCRIPT: [*program]}
    for name, _, value in arguments:
        values.setdefault(name, []).extend([] if value is None else [value])
    found: dict[str, Any] = {name: " ".join(it) if it else True for name, it in values.items()}
    typed = {name.removeprefix(f"{SCRIPT}.").lstrip("-+") for name in values}
    swept = {key: it for key, it in (script.get(WANDB_CONFIG) or {}).items() if key not in typed}
    return found | {f"{SCRIPT}.{key}" if key in ours else key: it for key, it in _flat(swept)}


def shared_goal(metric: str, runs: Sequence[RunView]) -> Goal:
    return goal_of(metric, {name: it for run in runs for name, it in run.directions.items()})


def differing_keys(runs: Sequence[RunView]) -> list[str]:
    keys = dict.fromkeys(key for run in runs for key in run.settings)
    first = runs[0].settings if runs else {}
    return [key for key in keys if any(run.settings.get(key) != first.get(key) for run in runs)]


def shown_settings(run: RunView, keys: Sequence[str]) -> dict[str, Any]:
    """Return those of the settings that the run has, without secrets."""
    own = {key: run.settings[key] for key in keys if key in run.settings}
    shown: dict[str, Any] = Secrets().without(own)
    return shown


def spelled(value: object) -> str:
    """Return a setting's value as it is typed."""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def as_words(settings: dict[str, Any]) -> str:
    return " ".join(f"{key}={spelled(value)}" for key, value in settings.items())


def _flat(values: dict[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in values.items():
        if isinstance(value, dict):
            yield from _flat(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", value
