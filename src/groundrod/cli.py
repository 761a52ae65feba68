"""The command line: parses, calls, prints."""

import argparse
import io
import sys
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from .runtime.errors import Refusal
from .runtime.project import PACKAGE, short_path

if TYPE_CHECKING:
    from .runtime.config.layers import Config
    from .runtime.runs.folder import RunFolder

# Commands import what they need themselves, so that --help and `train` never load torch here.


def main(argv: Sequence[str] | None = None) -> int:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    parser = _parser()
    options, rest = parser.parse_known_args(argv)
    if options.command is None:
        parser.print_help()
        return 2
    options.settings += rest  # settings after a flag; a mistyped flag is refused with them
    try:
        return int(options.call(options))
    except Refusal as refusal:
        print(f"error: {refusal}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog=PACKAGE)
    commands = parser.add_subparsers(dest="command", metavar="COMMAND")
    train = commands.add_parser("train", help="train, test and record one run")
    train.set_defaults(call=_train)
    plan = commands.add_parser("plan", help="show how a run would use this machine, or another")
    plan.set_defaults(call=_plan)
    for command in (train, plan):
        command.add_argument(
            "settings",
            nargs="*",
            metavar="[CONFIG] key=value",
            help="a name in configs/ or a path, then settings such as trainer.devices=2",
        )
    plan.add_argument("--os", choices=["linux", "macos", "windows", "wsl"], type=str.lower)
    plan.add_argument("--gpus", type=int, metavar="N", help="on macOS, 1 means MPS")
    plan.add_argument("--cpus", type=int, metavar="N")
    plan.add_argument("--json", action="store_true")
    resume = commands.add_parser("resume", help="continue a run from its last finished epoch")
    resume.set_defaults(call=_resume)
    evaluate = commands.add_parser("eval", help="test a run's best checkpoint")
    evaluate.set_defaults(call=_eval)
    for command in (resume, evaluate):
        command.add_argument(
            "settings",
            nargs="*",
            metavar="[RUN] key=value",
            help="a run folder (default: the latest in runs/), then settings to change",
        )
    doctor = commands.add_parser("doctor", help="try each mechanism that training needs")
    doctor.set_defaults(call=_doctor, settings=[])
    doctor.add_argument("--json", action="store_true")
    return parser


def _train(options: argparse.Namespace) -> int:
    from .runtime.config.schema import load_checked
    from .runtime.runs.supervisor import Supervisor

    return Supervisor(load_checked(options.settings)).run()


def _stored(options: argparse.Namespace) -> "tuple[RunFolder, Config]":
    from .runtime.config.layers import load_stored, split_name
    from .runtime.config.schema import checked
    from .runtime.runs.folder import RunFolder

    name, overrides = split_name(options.settings)
    folder = RunFolder.find(name)
    return folder, checked(load_stored(options.command, folder.path, overrides))


def _resume(options: argparse.Namespace) -> int:
    from .runtime.runs.supervisor import Supervisor

    folder, config = _stored(options)
    folder.lock()
    overrides = [word.partition("=")[0] for word in config.arguments[2:]]
    if "run.dir" in overrides:
        raise Refusal("a run is resumed in its own folder, so run.dir can't change.")
    if not folder.last_checkpoint.exists():
        raise Refusal(f"{config.arguments[1]} finished no epoch, so there is nothing to resume.")
    if not overrides and folder.read_summary().get("status") == "finished":
        raise Refusal(f"{config.arguments[1]} has finished.", "a larger trainer.max_epochs")
    return Supervisor(config, folder).run()


def _eval(options: argparse.Namespace) -> int:
    folder, config = _stored(options)

    from .evaluate import evaluate

    metrics = evaluate(folder, config)
    print(f"{short_path(folder.chosen_checkpoint() or '')}, on one process:")
    print("\n".join(f"{name}={value:.7g}" for name, value in metrics.items()))
    return 0


def _doctor(options: argparse.Namespace) -> int:
    from .runtime.planning.doctor import diagnose

    if options.settings:
        raise Refusal(f"doctor takes only --json, not {options.settings[0]}.")
    diagnosis = diagnose()
    print(diagnosis.to_json() if options.json else diagnosis.describe())
    return 0 if diagnosis.ok else 1


def _plan(options: argparse.Namespace) -> int:
    from .runtime.config.schema import load_checked
    from .runtime.planning.facts import Facts, gather

    if (options.gpus or 0) < 0 or (options.cpus is not None and options.cpus < 1):
        raise Refusal("--gpus must be at least 0, and --cpus at least 1.")
    config = load_checked(options.settings)
    facts = None
    if options.os or options.gpus is not None or options.cpus:
        real = gather()
        gpus = real.gpus if options.gpus is None else options.gpus
        facts = Facts(options.os or real.os, options.cpus or real.cpus, gpus)
        if facts.os == "macos":
            facts = replace(facts, gpus=min(gpus, 1))

    from .train import check_and_plan

    plan = check_and_plan(config, facts)
    print(plan.to_json() if options.json else plan.describe())
    return 0
