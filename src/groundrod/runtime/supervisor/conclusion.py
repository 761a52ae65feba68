"""The end of a launch: record it, finish W&B, and say how it went."""

import sys
import time
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING

from ..common.errors import Refusal
from ..common.project import command_line, short_path
from ..common.protocol.outcome import Outcome
from .console import Console, format_metrics
from .recorder import Recorder
from .shutdown import Shutdown

if TYPE_CHECKING:
    from .wandb_run import WandbRun


def conclude(
    shutdown: Shutdown,
    console: Console,
    recorder: Recorder | None,
    wandb: "WandbRun",
    warnings: list[str],
    upload: Callable[[], Refusal | None],
) -> tuple[int, bool]:
    """Return the exit code, and whether W&B is done with the run."""
    verdict = shutdown.verdict(opened=recorder is not None and recorder.begun)
    code, error = verdict.exit_code, verdict.error and console.masked(verdict.error)
    console.best_effort = True
    for warning in warnings:  # again, as they have long scrolled away
        console.say(f"warning: {warning}", sys.stderr)
    if error:
        console.say(f"error: {error}", sys.stderr)
    with suppress(OSError):  # a full disk must not keep the run's end from being recorded
        Outcome(recorder.folder.path if recorder else None, error).send()
    if recorder is None:
        return code, wandb.finish(code, None, shutdown.out_of_time)[1]

    folder = recorder.folder
    if not recorder.begun:  # the run stays what it was, in W&B too
        done = wandb.finish(int(not recorder.was_finished), None, shutdown.out_of_time)[1]
        wandb.remove_files()
        if error and not isinstance(error, Refusal):
            with suppress(OSError):
                console.keep_in(folder.log)
        console.say(f"{short_path(folder.path)} has not trained, and stays as it was.")
        return code, done

    failed_step = shutdown.failed_step if error else None
    try:
        recorder.close(verdict.status, str(error) if error else None, failed_step)
    except OSError as failure:
        console.say(f"error: can't record the run's end: {failure}", sys.stderr)
        code = code or 1
    soon = time.monotonic() + 1
    console.screen.catch_up(lambda: time.monotonic() > soon)  # for W&B's copy of the output
    line, done = wandb.finish(code, folder.chosen_checkpoint(), shutdown.out_of_time)
    if line:
        console.say(line)
    if problem := upload():
        again = command_line("resume", short_path(folder.path))
        console.say(
            f"error: {problem}\n  try: {again}" if not problem.fix else f"error: {problem}",
            sys.stderr,
        )
        console.say(f"run: {short_path(folder.path)}")
        return code or 1, done
    unfinished = code or verdict.status != "finished"
    if not unfinished:
        console.say(f"to repeat: {recorder.repeat}")
    if best := recorder.best:
        console.say(f"best: {format_metrics({best.metric: best.value})} at step {best.step}")
    console.say(f"{verdict.status}: {format_metrics(recorder.result())}".rstrip(": "))
    if failed_step is not None and recorder.is_replayable:
        console.say(f"to debug: {command_line('replay', short_path(folder.path))}")
    if verdict.status == "interrupted" or (unfinished and folder.last_checkpoint.exists()):
        console.say(f"to continue: {command_line('resume', short_path(folder.path))}")
    console.say(f"run: {short_path(folder.path)}")
    return code, done
