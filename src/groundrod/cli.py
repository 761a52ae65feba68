"""The command line: parses, calls, prints."""

import argparse
import io
import sys
from collections.abc import Sequence
from dataclasses import replace

from .runtime.errors import Refusal
from .runtime.project import PACKAGE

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
    return parser


def _train(options: argparse.Namespace) -> int:
    from .runtime.config.schema import load_checked
    from .runtime.runs.supervisor import Supervisor

    return Supervisor(load_checked(options.settings)).run()


def _plan(options: argparse.Namespace) -> int:
    from .runtime.config.schema import load_checked
    from .runtime.planning.facts import Facts, gather

    if (options.gpus or 0) < 0 or (options.cpus is not None and options.cpus < 1):
        raise Refusal("--gpus must be at least 0, and --cpus at least 1.")
    config = load_checked(options.settings)
    facts = gather()
    if options.os or options.gpus is not None or options.cpus:
        gpus = facts.gpus if options.gpus is None else options.gpus
        facts = Facts(options.os or facts.os, options.cpus or facts.cpus, gpus)
        if facts.os == "macos":
            facts = replace(facts, gpus=min(gpus, 1))

    from .train import check_and_plan

    plan = check_and_plan(config, facts)
    print(plan.to_json() if options.json else plan.describe())
    return 0
