"""The course of `tune`, and what it prints."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

from ...common.config.config import Config
from ...common.project import command_line, short_path
from ...entries.machine import gather_facts
from ...supervisor.runner import Runner
from .advice import diagnosis, suggestions
from .search import Search
from .trials import Trials
from .tuned_file import TunedFile

_say = partial(print, flush=True)


def tune(
    runner: Runner, words: Sequence[str], config: Config, scratch: Path, output: TunedFile
) -> None:
    trials, facts = Trials(runner, words, scratch), gather_facts()
    plan = trials.plan
    _say(f"Timing short trials: {plan.strategy}, {plan.devices} process(es), {plan.accelerator}.")
    search = Search(trials, config, _say)
    _say(f"A step takes {1000 * search.first.seconds:.3g} ms. {diagnosis(search.first)}")
    cpus = facts.cpus if config.run.cpus == "auto" else min(config.run.cpus, facts.cpus)
    gain = search.run(max(1, cpus // plan.devices))
    if search.kept:
        output.write(search.kept)
        _say(f"Training is about {gain:.2f} times as fast. {diagnosis(search.latest)}")
    else:
        output.write({})
        _say("No gain is beyond the noise, so the settings stay as they are.")
    if lines := suggestions(config, plan, facts, search.latest):
        _say("\n  ".join(["These change results, so they are left to you:", *lines]))
    name, secrets = short_path(output.path), (f"{key}=VALUE" for key in output.secrets)
    _say(f"wrote {name}\nTo train with it: {command_line('train', name, *secrets)}")
