"""`repeat`: one run for each combination of values, then each metric's mean and spread."""

import hashlib
import itertools
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from ...common.config.config import Config, split_name
from ...common.config.script import script_file
from ...common.config.script_words import split_script
from ...common.config.secrets import Secrets
from ...common.errors import Refusal, suggest
from ...common.project import short_path
from ...common.storage.run_folder import RunFolder
from ...supervisor.reports.comparison import Comparison
from ...supervisor.reports.pages import write_own_page
from ...supervisor.reports.run_view import RunView, as_words, named_arguments
from ...supervisor.reports.spread import Group, is_a_seed
from ...supervisor.reports.table import table
from .changes import Changes
from .ledger import Entry, Ledger
from .local_pool import LocalPool
from .pool import Pool
from .trial import DONE, Trial, fingerprint, folder_of, preview

_MOST_RUNS = 1000
_A_FOLD = re.compile(r"(^|[._+-])(fold|split)([_-]?(id|idx|index))?$")
# An escaped comma, a quoted text at the start of a value or an item, or any one character.
_TOKEN = re.compile(r"""\\,|(?<![^,\[{:\s])(?:'[^']*'|"[^"]*")|.""", re.DOTALL)
_QUOTED = re.compile(r"""'[^']*'|"[^"]*\"""")


def split_values(text: str) -> list[str]:
    r"""Split at each comma that is not in quotes, in brackets, or written as `\,`."""
    values, depth = [""], 0
    for token in _TOKEN.findall(text):
        depth = max(0, depth + (token in "[{(") - (token in "]})"))
        if token == "," and not depth:
            values.append("")
        else:
            values[-1] += "," if token == "\\," else token
    return [value.strip() for value in values] if len(values) > 1 else values


@dataclass(frozen=True)
class _Combination:
    words: list[str]
    varied: dict[str, str]
    config: Config


class Repeat:
    def __init__(
        self,
        arguments: Sequence[str],
        jobs: int | None,
        over: Sequence[str],
        pool: type[Pool] = LocalPool,
    ) -> None:
        settings, script = split_script(arguments)
        name, overrides = split_name(settings)
        self._name = [name] if name else []
        given = dict(map(_setting, overrides))
        parent = given.pop("run.dir", None)
        self._ours = [*given]
        self._script: list[tuple[str, str | None]] = []
        if script is not None:
            script_file(script)
            self._script, own = _scripts_words(script, self._ours)
            given |= own
        self._varied = [key for key, values in given.items() if len(values) > 1]
        if not self._varied or len(parent or ()) > 1:
            problem = "repeat needs a setting with several values, and that can't be run.dir."
            raise Refusal(problem, "-- train.py --seed 0,1,2" if script else "run.seed=0,1,2")
        bare = {key.lstrip("-+"): key for key in self._varied}  # `--over --seed` can't be typed
        over = [key if key in self._varied else bare.get(key, key) for key in over]
        for key in set(over) - set(self._varied):
            problem = f"--over names {key}, which has no list of values."
            raise Refusal(f"{problem} {suggest(key, self._varied)}")
        self._over = over or [it for it in self._varied if is_a_seed(it) or _A_FOLD.search(it)]
        self._combinations = list(self._combine(given))
        first = self._combinations[0].config
        # Not of the values, so that more of them can be added later.
        identity = ascii([short_path(first.source.path), sorted(given)])
        digest = hashlib.sha256(identity.encode()).hexdigest()[:8]
        folder = Path(parent[0] if parent else f"runs/repeat-{first.source.path.stem}-{digest}")
        self._folder = folder.expanduser().absolute()
        if RunFolder(self._folder).holds_a_run():
            raise Refusal(f"run.dir {folder} already holds a run.", "a folder for all of the runs")
        self._pool = pool(self._folder, jobs, bool(script))

    def _combine(self, given: dict[str, list[str]]) -> Iterator[_Combination]:
        rows = list(itertools.islice(itertools.product(*given.values()), _MOST_RUNS + 1))
        if len(rows) > _MOST_RUNS:
            raise Refusal(f"that is more than {_MOST_RUNS:,} runs.", "a sweep")
        for row in rows:
            chosen = dict(zip(given, row, strict=True))
            words = [f"{key}={chosen[key]}" for key in self._ours]
            words += [start + (chosen[key] if key else "") for start, key in self._script]
            varied = Secrets().without({key: chosen[key] for key in self._varied})
            yield _Combination(words, varied, preview([*self._name, *words], {}))

    def run(self) -> int:
        with self._pool.opened("repeat"):
            ledger = Ledger(self._folder)
            trials = list(self._trials(ledger))
            waiting = [trial for trial in trials if trial.status not in DONE]
            share = f"{len(waiting)} of {len(trials)}"
            self._pool.say(f"repeat: {short_path(self._folder)}, {share} trials to run")
            if same := len(self._combinations) - len(trials):
                self._pool.say(f"note: {same} more would have the same config as one of these.")
            changes = Changes(self._folder, ledger, trials)
            for note in changes.since_the_last_start(goes_on=bool(waiting)):
                self._pool.say(table([[f"note: {note}"]]))
            self._pool.run(iter(waiting), len(waiting), changes, trials[0].config)
            finished = [trial for trial in trials if trial.status == "finished"]
            if finished:
                self._report(trials)
            if missing := [trial for trial in trials if trial not in finished]:
                share = f"{len(missing)} of {len(trials)}"
                self._pool.say(f"{share} runs have not finished:")
                self._pool.say(
                    table([[it.name, it.status, as_words(it.settings)] for it in missing])
                )
        return self._pool.interrupted or int(bool(missing))

    def _trials(self, ledger: Ledger) -> Iterator[Trial]:
        """Give each config the folder that it had before. One that has changed gets a new one."""
        ledger.require_whole()
        numbers = {entry.fingerprint: number for number, entry in ledger.entries.items()}
        distinct: dict[str, _Combination] = {}
        for it in self._combinations:
            distinct.setdefault(fingerprint(it.config), it)
        for known, it in distinct.items():
            if (number := numbers.get(known)) is None:
                number = max(ledger.entries, default=0) + 1
                while folder_of(self._folder, number).path.with_suffix(".log").exists():
                    number += 1  # that file is the user's
                ledger.note(number, Entry(fingerprint=known))
            words = [*self._name, f"wandb.group={self._folder.name}", *it.words]
            yield Trial(number, folder_of(self._folder, number), it.varied, words, {}, it.config)

    def _report(self, trials: list[Trial]) -> None:
        # With no seed or fold among the keys, the spread is over all of them.
        over = self._over or self._varied
        groups: dict[str, Group] = {}
        for trial in trials:
            name = as_words({key: it for key, it in trial.settings.items() if key not in over})
            group = groups.setdefault(name, Group(name=name))
            if trial.status == "finished":
                group.runs.append(RunView(trial.folder))
            elif trial.status == "failed":
                own = {key: it for key, it in trial.settings.items() if key in over}
                group.failed.append(f"{trial.name} ({as_words(own)})")
        scored = [group for group in groups.values() if group.runs]
        comparison = Comparison([run for it in scored for run in it.runs], scored, over)
        page = write_own_page(self._folder / "report.html", comparison.page(self._folder.name))
        self._pool.say(f"\n{comparison.describe()}\npage: {short_path(page)}")


def _setting(word: str) -> tuple[str, list[str]]:
    key, equals, text = word.partition("=")
    if not equals:
        problem = f"{word!r} (command line) is not a setting. Settings follow the config's name."
        raise Refusal(problem, "key=a,b,c with no spaces, such as run.seed=0,1,2")
    return key, _values(key, text)


def _values(key: str, text: str) -> list[str]:
    values = split_values(text)
    if len(values) > 1 and not all(values):
        problem = f"{key} (command line) has an empty value in its list."
        raise Refusal(problem, r"no stray comma, or \, for one that is meant")
    return list(dict.fromkeys(values))


def _scripts_words(
    script: Sequence[str], ours: Sequence[str]
) -> tuple[list[tuple[str, str | None]], dict[str, list[str]]]:
    """Return each word as its start and the key of its rest, and the values of those keys."""
    program, arguments = named_arguments(script, ours)
    words: list[tuple[str, str | None]] = [(word, None) for word in ("--", *program)]
    given: dict[str, list[str]] = {}
    for name, start, text in arguments:
        if text is None:
            words.append((start, None))
            continue
        keys = itertools.chain([name], (f"{name} ({n})" for n in itertools.count(2)))
        key = next(it for it in keys if it not in given and it not in ours)
        values = _values(key, text)
        if not start or start.startswith("-"):  # Hydra needs its quotes, and removes them itself
            values = [it[1:-1] if _QUOTED.fullmatch(it) and "," in text else it for it in values]
        given[key] = values
        words.append((start, key))
    return words, given
