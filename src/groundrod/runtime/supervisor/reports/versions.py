"""Tell apart the runs that were made from different code or data."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import PurePosixPath

from ...common.errors import first_few
from ...common.storage.inputs import differing
from .run_view import RunView

_WITHOUT_EFFECT = ("platform", "python", "wandb")
_MOST_NAMES = 4


def differing_libraries(ours: Mapping[str, str], theirs: Mapping[str, str]) -> list[str]:
    shared = [name for name in ours if name in theirs and name not in _WITHOUT_EFFECT]
    return [f"the version of {name}" for name in shared if ours[name] != theirs[name]]


def differences(one: RunView, other: RunView) -> list[str]:
    """Name what both runs used, with different contents."""
    ours, theirs = one.summary, other.summary
    if ours.inputs and theirs.inputs:
        libraries = differing_libraries(ours.versions, theirs.versions)
        return [*differing(ours.inputs, theirs.inputs), *libraries]
    if ours.inputs or theirs.inputs:
        return ["the runtime's version"]
    if not (ours.git and theirs.git):  # which is all that earlier versions recorded
        return []
    if ours.git.commit != theirs.git.commit:
        return ["the commit"]
    return ["the uncommitted changes"] if _edits(one) != _edits(other) else []


def _edits(run: RunView) -> list[bytes]:
    """Return the patch of each file but the configs, whose effect the settings show."""
    return [it for it in run.patch.split(b"diff --git ") if not re.match(rb".*\.ya?ml\n", it)]


@dataclass
class Version:
    """Runs of which no two differ."""

    runs: list[RunView] = field(default_factory=list)
    causes: list[str] = field(default_factory=list)  # that keep it from the versions before it
    _samples: dict[str, RunView] = field(default_factory=dict)  # one of each record

    def differences(self, run: RunView) -> list[str]:
        return [name for it in self._samples.values() for name in differences(it, run)]

    def add(self, run: RunView) -> None:
        self.runs.append(run)
        self._samples[run.summary.model_dump_json(include={"inputs", "versions", "git"})] = run


def forget_outputs(runs: Sequence[RunView]) -> None:
    """Take what the scripts of these runs write out of the inputs of each."""
    written = {it for run in runs if run.summary.script for it in run.summary.script.outputs}
    written |= {folder.as_posix() for it in written for folder in PurePosixPath(it).parents}
    for summary in (run.summary for run in runs if run.summary.script):
        summary.inputs = {name: it for name, it in summary.inputs.items() if name not in written}
        summary.edited = [name for name in summary.edited if name not in written]


def by_version(runs: Sequence[RunView]) -> list[Version]:
    forget_outputs(runs)
    versions: list[Version] = []
    for run in runs:
        home = next((it for it in versions if not it.differences(run)), None)
        if home is None:
            home = Version(causes=[name for it in versions for name in it.differences(run)])
            versions.append(home)
        home.add(run)
    return versions


def what_differs(versions: Sequence[Version]) -> str:
    return listed([name for it in versions for name in it.causes])


def listed(names: Sequence[str]) -> str:
    return first_few([*dict.fromkeys(names)], _MOST_NAMES)
