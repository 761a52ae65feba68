"""The commands that come before a long run."""

import argparse
import json
import sys
import tempfile
from contextlib import closing
from dataclasses import asdict, replace
from pathlib import Path

from ..common.errors import Refusal


def plan(options: argparse.Namespace) -> int:
    from ..common.config import listing
    from ..common.planning.facts import Facts
    from ..common.storage.stored_run import new_config

    if (options.gpus or 0) < 0 or (options.cpus is not None and options.cpus < 1):
        raise Refusal("--gpus must be at least 0, and --cpus at least 1.")
    config = new_config(options.settings)
    config.secrets.mask(sys.stdout)
    config.secrets.mask(sys.stderr)

    from ..entries.machine import gather_facts
    from ..entries.planner import check_and_plan
    from ..entries.script.planning import plan_script

    facts = None
    if options.os or options.gpus is not None or options.cpus:
        real = gather_facts()
        gpus = real.gpus if options.gpus is None else options.gpus
        facts = Facts(options.os or real.os, options.cpus or real.cpus, gpus)
        if facts.os == "macos":
            facts = replace(facts, gpus=min(gpus, 1))

    try:
        plan = plan_script(config, facts) if config.script else check_and_plan(config, facts)
    finally:  # it helps most when a value is refused
        if options.show_config and not options.json:
            print(listing.describe(config), flush=True)
    shown = {"config": listing.entries(config)} if options.show_config else {}
    print(json.dumps(asdict(plan) | shown, indent=2) if options.json else plan.describe())
    return 0


def check(options: argparse.Namespace) -> int:
    from ..common.config.script_words import with_settings
    from ..common.storage.stored_run import new_config
    from ..supervisor.runner import open_runner
    from ..supervisor.stop_signals import raising_on_a_signal
    from ..tools.check import findings

    if not options.deadline > 0:
        raise Refusal("--deadline must be above 0.")
    with raising_on_a_signal(), tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        config = new_config(with_settings(options.settings, f"run.dir={Path(scratch, 'run')}"))
        config.secrets.mask(sys.stdout)
        config.secrets.mask(sys.stderr)
        with open_runner() as runner:
            from ..tools.check.command import rehearse

            verdicts = []
            with closing(rehearse(runner, config, Path(scratch), options.deadline)) as coming:
                for verdict in coming:
                    verdicts.append(verdict)
                    if not options.json:
                        print(verdict.describe(), flush=True)
    print(findings.to_json(verdicts) if options.json else findings.conclusion(verdicts))
    return 1 if findings.count(verdicts, "error") else 0


def tune(options: argparse.Namespace) -> int:
    from ..common.storage.stored_run import new_config
    from ..supervisor.runner import open_runner
    from ..tools.tune.tuned_file import TunedFile

    config = new_config(options.settings)
    config.secrets.mask(sys.stdout)
    config.secrets.mask(sys.stderr)
    if config.script:
        raise Refusal(
            "tune needs a config, since it writes one, but this is a script.",
            "settings such as run.workers=2 or run.channels_last=true, before the `--` of train",
        )
    output = TunedFile(options.output, options.settings, config)
    with (
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch,
        open_runner() as runner,
    ):
        from ..tools.tune.command import tune

        tune(runner, options.settings, config, Path(scratch), output)
    return 0


def doctor(options: argparse.Namespace) -> int:
    from ..tools.doctor import diagnose

    diagnosis = diagnose()
    print(diagnosis.to_json() if options.json else diagnosis.describe())
    return 0 if diagnosis.ok else 1
