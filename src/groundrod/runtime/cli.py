"""The command line: its words, and how a command ends."""

import argparse
import io
import os
import re
import shlex
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from .commands import preparing, results, trained, training, upkeep
from .common import frozen_code, hash_seed
from .common.config.script_words import split_script
from .common.errors import Refusal, portable
from .common.project import PACKAGE
from .supervisor.stop_signals import Signalled

_WITH_SCRIPTS = ("train", "plan", "check", "repeat", "tune")
_SUBMITTED = ("train", "resume", "sweep", "repeat")
_FROM_MAKE = {"--words": "ARGS", "--script": "SCRIPT"}
_WITH_TRIALS = (preparing.check, preparing.tune, training.sweep, training.repeat)


def main(argv: Sequence[str] | None = None) -> int:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    parser = _parser()
    is_the_program = argv is None
    if argv is None:
        argv = sys.argv[1:] = [*_with_makes_words(sys.argv[1:])]
    submits = len(argv) > 1 and argv[0] == "submit" and argv[1] in _SUBMITTED
    argv = argv[submits:]
    own = split_script(argv)[0] if argv and argv[0] in _WITH_SCRIPTS else argv
    options, rest = parser.parse_known_args(own)
    if options.command is None:
        parser.print_help()
        return 2
    if "settings" in options:  # those after a flag, and `wandb agent`'s --model.lr=0.1
        words = options.settings + rest
        options.settings = [re.sub(r"^--(?=\w+[.\w]*=)", "", word) for word in words]
        options.settings += argv[len(own) :]
    elif "runs" in options and not any(word.startswith("-") for word in rest):
        options.runs += rest
    elif rest and options.call is training.sweep and "=" in rest[0]:
        parser.error(f"a sweep takes a setting such as {rest[0]} in its file's `command`")
    elif rest:
        parser.error(f"unrecognized arguments: {' '.join(rest)}")
    from .common.config.wandb_variables import tidy_wandb_variables

    tidy_wandb_variables()
    options.restart_with = hash_seed.restart_with if is_the_program else lambda seed: None
    try:
        frozen_code.apply()
        if options.call in _WITH_TRIALS and not submits:
            if sys.platform == "linux":  # where they are forks, which have this process's seed
                options.restart_with(hash_seed.for_run())
            os.environ[hash_seed.VARIABLE] = str(hash_seed.for_run())
        from .common.config.trust import consenting

        with consenting(getattr(options, "trust", False)):
            code = int((training.submit if submits else options.call)(options))
        sys.stdout.flush()
        return code
    except BrokenPipeError:  # the reader has all that it wants, as with `| head`
        from .supervisor.screen import discard_output

        discard_output(sys.stdout)
        return 0
    except Refusal as refusal:
        from .common.protocol.outcome import Outcome

        print(f"error: {refusal}", file=sys.stderr)
        Outcome(error=portable(refusal)).send()
        return 2
    except KeyboardInterrupt:
        return 130
    except Signalled as signalled:
        return signalled.exit_code


def _with_makes_words(words: Sequence[str]) -> Iterator[str]:
    """Split make's SCRIPT, and an ARGS in which a shell would expand something."""
    for number, word in enumerate(words):
        flag, _, text = word.partition("=")
        if word == "--":
            yield from words[number:]
            return
        if flag not in _FROM_MAKE:
            yield word
            continue
        yield from ["--"] if flag == "--script" else []
        splitter = shlex.shlex(text, posix=True)
        splitter.whitespace_split, splitter.commenters = True, ""
        splitter.escape = "" if sys.platform == "win32" else splitter.escape
        try:
            yield from splitter
        except ValueError as error:
            sys.exit(f"error: {_FROM_MAKE[flag]} can't be split into words: {error}.")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog=PACKAGE)
    subparsers = parser.add_subparsers(dest="command", metavar="COMMAND")

    def add(
        call: Callable[[argparse.Namespace], int], does: str, subject: str = ""
    ) -> argparse.ArgumentParser:
        command = subparsers.add_parser(call.__name__.strip("_"), help=does, description=does)
        command.set_defaults(call=call)
        if subject:
            first = {"CONFIG": "a name in configs/ or a path", "RUN": "a run (default: the latest)"}
            meaning = f"{first[subject]}, then settings such as trainer.devices=2"
            if call.__name__ in _WITH_SCRIPTS and call is not preparing.tune:
                meaning += (
                    ". In place of CONFIG, end with -- SCRIPT [ARG ...] or -- -m MODULE [ARG ...]"
                )
            metavar = f"[{subject}] key=value"
            command.add_argument("settings", nargs="*", metavar=metavar, help=meaning)
        if subject == "RUN" or call is trained.predict:
            consent = "let a run from elsewhere run whatever its config and checkpoints name"
            command.add_argument("--trust", action="store_true", help=consent)
            own = "use the code that the run has saved, in place of the current files"
            command.add_argument("--saved-code", action="store_true", help=own)
        elif subject and call is not preparing.plan:
            consent = "let the checkpoint in run.init_from run whatever it names"
            command.add_argument("--trust", action="store_true", help=consent)
        return command

    add(training.train, "train, test and record one run", "CONFIG")
    plan = add(preparing.plan, "show how a run would use this machine, or another", "CONFIG")
    plan.add_argument("--os", choices=["linux", "macos", "windows", "wsl"], type=str.lower)
    plan.add_argument("--gpus", type=int, metavar="N", help="on macOS, 1 means MPS")
    plan.add_argument("--cpus", type=int, metavar="N")
    plan.add_argument("--json", action="store_true")
    plan.add_argument("--show-config", action="store_true", help="each value, and where it was set")
    check = add(
        preparing.check,
        "rehearse a task for GPUs, Windows, macOS, two ranks and a resume",
        "CONFIG",
    )
    check.add_argument("--json", action="store_true")
    check.add_argument(
        "--deadline", type=float, default=60, metavar="SECONDS", help="for a batch (default: 60)"
    )
    tune = add(preparing.tune, "find the fastest settings that keep a task's results", "CONFIG")
    tune.add_argument("--output", type=Path, metavar="FILE", help="instead of CONFIG_tuned.yaml")
    add(preparing.doctor, "try each mechanism that training needs").add_argument(
        "--json", action="store_true"
    )
    resume = add(training.resume, "continue a run from its last checkpoint", "RUN")
    replay = add(trained.replay, "run one step of a run again, where a debugger works", "RUN")
    replay.add_argument("--step", type=int, metavar="N", help="default: where the run failed")
    debug = "open the debugger on an error, and with --step at that step's training_step"
    replay.add_argument("--pdb", action="store_true", help=debug)
    evaluate = add(trained.eval_, "test a run's best checkpoint", "RUN")
    predict = add(trained.predict, "write a run's predictions as CSV")
    predict.add_argument(
        "settings",
        nargs="*",
        metavar="RUN [PATH] key=value",
        help="a run, then files or folders (default: the task's predict_dataloader), and settings",
    )
    predict.add_argument("--output", type=Path, metavar="FILE", help="instead of the screen")
    predict.add_argument("--batch-size", type=int, metavar="N", help="for the samples of files")
    export = add(
        trained.export,
        "write a run's model as a torch.export program, ONNX, safetensors or one checkpoint",
        "RUN",
    )
    formats = ["pt2", "onnx", "safetensors", "ckpt"]
    export.add_argument("--format", choices=formats, default="pt2", type=str.lower)
    for each in (resume, evaluate, predict, export):
        each.add_argument("--from", dest="checkpoint", metavar="FILE", help="such as previous.ckpt")
    sweep = add(training.sweep, "run a W&B sweep file on this machine")
    sweep.add_argument("file", type=Path, metavar="FILE")
    sweep.add_argument("--count", type=int, metavar="N", help="trials, instead of run_cap")
    repeat = add(
        training.repeat, "run each combination of key=a,b,c, and show the spread", "CONFIG"
    )
    averaged = "a key to average over (default: seeds and folds)"
    repeat.add_argument("--over", action="append", default=[], metavar="KEY", help=averaged)
    for each in (sweep, repeat):
        each.add_argument(
            "--jobs", type=int, metavar="N", help="runs at a time (default: what fits)"
        )
    submit = add(training.submit, "send a command to SLURM, with the resources under slurm.*")
    submit.add_argument("sent", choices=_SUBMITTED, help="followed by that command's own words")
    cancel = add(training.cancel, "end jobs that submit has sent, once their runs have saved")
    cancel.add_argument("runs", nargs="+", metavar="JOB", help="its number, its run, or a sweep")
    runs = add(results.runs, "list the runs in runs/, best first")
    runs.add_argument("--sort", metavar="METRIC", help="instead of each run's run.monitor")
    runs.add_argument("--mode", choices=["min", "max"], type=str.lower, help="the best of METRIC")
    runs.add_argument("--json", action="store_true")
    compare = add(results.compare, "show how runs differ, and write a page with their curves")
    compare.add_argument("runs", nargs="+", metavar="RUN", help="a run, or a folder of runs")
    compare.add_argument("--output", type=Path, metavar="FILE", help="instead of runs/compare.html")
    prune = add(results.prune, "delete the checkpoints that no resume or eval needs")
    prune.add_argument("runs", nargs="*", metavar="RUN", help="default: all in runs/")
    prune.add_argument("--yes", action="store_true", help="don't ask")
    add(upkeep.lock, "pin the installed packages in requirements.lock")
    new = add(upkeep.new, "write a small working task to start from")
    new.add_argument("name", metavar="NAME")
    kinds = ["plain", "table", "text", "language"]
    new.add_argument("--kind", choices=kinds, default="plain", type=str.lower)
    update = add(upkeep.update, "replace this project's runtime with a template's")
    update.add_argument("source", metavar="SOURCE", help="the template's git URL, folder or zip")
    update.add_argument("--force", action="store_true", help="discard your edits in runtime/")
    return parser
