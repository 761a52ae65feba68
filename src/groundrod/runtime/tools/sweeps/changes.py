"""Keep the trials of one folder to one version of the config, the code and the data."""

import itertools
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from ...common.errors import Refusal
from ...common.project import SOURCE, short_path
from ...common.storage.inputs import changed, locate
from ...common.storage.run_folder import RunFolder
from ...supervisor.git_state import Repository
from ...supervisor.provenance import versions
from ...supervisor.reports.run_view import RunView, settings_of, spelled
from ...supervisor.reports.versions import (
    by_version,
    differing_libraries,
    forget_outputs,
    listed,
    what_differs,
)
from .ledger import Ledger
from .trial import DONE, Trial

_A_FILES_NEW_BLOB = re.compile(
    r"(?m)^diff --git a/.* b/(.*)\n(?:.* mode .*\n)*index \w+\.\.(\w{7})"
)


class Changes:
    """A trial that is done is never moved, since the user may refer to it. Others are set aside."""

    def __init__(self, folder: Path, ledger: Ledger, trials: Sequence[Trial]) -> None:
        """`trials` may be empty and grow later."""
        self._folder, self._ledger, self._trials = folder, ledger, trials
        self._done: dict[Trial, RunView] = {}

    def since_the_last_start(self, goes_on: bool) -> Iterator[str]:
        """Refuse to mix old trials with new ones, or with each other. Yield what else to tell."""
        done, away = self._runs_that_are_done(), f"{short_path(self._folder)} away"
        causes = dict(zip(done, self._causes(done), strict=True))
        found = by_version([run for run in done.values() if run.summary.inputs])
        mixed = len(found) > 1 or any(run.resumed_with for run in done.values())
        if len(found) > 1 and not any(causes.values()):  # a file that is gone
            causes = {trial: [what_differs(found)] for trial in done}
        if outdated := [trial.name for trial, names in causes.items() if names]:
            names = listed([name for it in causes.values() for name in it])
            problem = f"{names} changed after the start of {listed(outdated)}"
            if goes_on or mixed or len({*map(tuple, causes.values())}) > 1:
                moved = away if len(outdated) == len(done) else "those out of their folder"
                raise Refusal(
                    f"{problem}, and old and new trials can't be ranked together.",
                    f"undoing the change, or moving {moved} to train them anew",
                )
            yield f"{problem}. To train them anew, move {away}."
        elif goes_on and (old := [it.name for it, run in done.items() if not run.summary.inputs]):
            yield (
                f"no files of code or data are recorded for {listed(old)}. If you have edited any "
                f"since, move {away} to train all trials anew."
            )
        for trial in [it for it in self._trials if it.status not in DONE]:
            if (run := self._view_among_the_others(trial)) and (
                own := self._causes({trial: run})[0]
            ):
                yield self._set_aside(trial, own)

    def before(self, trial: Trial) -> list[str]:
        """Name what would set this trial apart from the others, if it started now."""
        runs = [*self._runs_that_are_done().values(), self._view_among_the_others(trial)]
        return _changed_files([*filter(None, runs)])

    def during(self, trial: Trial) -> tuple[list[str], str | None]:
        """Set aside a trial that has just ended, if it may have read both old and new files."""
        if (run := self._view_among_the_others(trial)) is None:
            return [], None
        if run.summary.script and trial.status not in DONE:  # its outputs may be unknown as yet
            return [], None
        others = [it for other, it in self._runs_that_are_done().items() if other is not trial]
        recorded = [it for it in (*others, run) if it.summary.inputs]
        names = _changed_files([run]) or [it for v in by_version(recorded) for it in v.causes]
        return names, self._set_aside(trial, names) if names else None

    def _runs_that_are_done(self) -> dict[Trial, RunView]:
        for trial in self._trials:
            if trial.status in DONE and trial not in self._done and (run := _view(trial)):
                self._done[trial] = run
        forget_outputs([*self._done.values()])
        return self._done

    def _view_among_the_others(self, trial: Trial) -> RunView | None:
        if run := _view(trial):
            forget_outputs([*self._runs_that_are_done().values(), run])
        return run

    def _causes(self, runs: dict[Trial, RunView]) -> list[list[str]]:
        """Name for each run what is no longer as it was."""
        now, files, causes = versions(), {}, []
        # A run that recorded no files is taken to have used those of the others.
        edited = _changed_files([*runs.values()])
        for trial, run in runs.items():
            record = run.summary.model_dump_json(include={"inputs", "git"})
            if record not in files:
                files[record] = (
                    _changed_files([run]) if run.summary.inputs else edited or _by_git(trial, run)
                )
            libraries = differing_libraries(run.summary.versions, now) if run.summary.inputs else []
            causes.append([*self._settings(trial, run), *files[record], *libraries])
        return causes

    def _settings(self, trial: Trial, run: RunView) -> list[str]:
        if run.resumed_with:
            return [f"{name} (in a resume)" for name in run.resumed_with]
        if entry := self._ledger.entries.get(trial.number):
            return [] if entry.fingerprint == trial.fingerprint else ["the config"]
        return [] if _has_its_config(trial, run) else ["the config"]

    def _set_aside(self, trial: Trial, names: Sequence[str]) -> str:
        places = (self._folder / "outdated" / f"{trial.name}-{n}" for n in itertools.count(1))
        place = next(it for it in places if not it.exists())
        (folder := RunFolder(trial.folder.path)).lock()  # refused while the user resumes it
        folder.unlock()
        place.parent.mkdir(exist_ok=True)
        trial.folder.path.rename(place)
        trial.status = "waiting"
        self._done.pop(trial, None)
        return (
            f"{listed(names)} changed after the start of {trial.name}, so it must start anew. "
            f"What it had is in {short_path(place)}."
        )


def _view(trial: Trial) -> RunView | None:
    with suppress(Refusal):
        return RunView(trial.folder)
    return None


def _changed_files(runs: Sequence[RunView]) -> list[str]:
    """A file that is gone may have been temporary. If it comes back changed, the runs differ."""
    inputs = {name: it for run in runs for name, it in run.summary.inputs.items()}
    return [name for name in changed(inputs) if locate(name)]


def _has_its_config(trial: Trial, run: RunView) -> bool:
    """Compare by the stored values, for a trial that trials.json does not know."""
    if trial.config is None:
        return False
    now, then = settings_of(trial.config.stored_values()), run.settings
    keys = {key for key in (*now, *then) if key.startswith(("model.", "data."))} | (
        now.keys() & then.keys()
    )
    pairs = (
        (now.get(key), then.get(key))
        for key in keys - trial.config.secrets.by_key.keys()
        if not key.startswith("wandb.")
    )
    return all(a == b or spelled(a).lower() == spelled(b).lower() for a, b in pairs)


def _by_git(trial: Trial, run: RunView) -> list[str]:
    """Name the user's modules that have changed, for a run that has recorded only its commit."""
    if not (run.summary.git and (repository := Repository.around(Path()))):
        return []
    homes = [Path(), *(trial.config.source.modules if trial.config else ())]
    files = [*SOURCE.glob("tasks/**/*.py"), *(it for home in homes for it in home.glob("*.py"))]
    own = {it.resolve() for it in files}
    plain = ["--no-color", "--no-ext-diff", "--src-prefix=a/", "--dst-prefix=b/"]
    commit = ["--end-of-options", run.summary.git.commit]
    now = set(_A_FILES_NEW_BLOB.findall(repository.git("diff", *plain, *commit, "--", "*.py")))
    then = set(_A_FILES_NEW_BLOB.findall(os.fsdecode(run.patch)))
    # The patch gives no blob for a file that git did not track.
    untracked = set(re.findall(r"(?m)^--- /dev/null\n\+\+\+ b/(.*?)\t", os.fsdecode(run.patch)))
    names = sorted({name for name, _ in now ^ then} - untracked)
    return [name for name in names if (repository.root / name).resolve() in own]
