"""Describe an error with the user's line first, and with its cause if that is well known."""

import dis
import traceback

from lightning.pytorch import Trainer

from ..compat.loaders import frames_in_worker
from ..compat.stacks import is_lost_worker
from ..user_code import is_users_file, users_line
from .task import Task

_LOST_WORKER = (
    "A loader worker was killed. Usually the machine has run out of memory, or /dev/shm is full.\n"
    "  try: fewer workers or a smaller batch, arrays in place of Python lists in the dataset, or "
    "in Docker a larger --shm-size"
)


def describe(error: Exception, who: str, trainer: Trainer | None) -> str:
    frames = [*traceback.extract_tb(error.__traceback__), *frames_in_worker(error)]
    own = [frame for frame in frames if is_users_file(frame.filename)]
    if is_lost_worker(error):  # it strikes wherever the rank happens to be
        return f"{who} failed. {_LOST_WORKER}\n{type(error).__name__}: {str(error).strip()}"
    lines = [f"{who} failed at {users_line(own)}:\n    {own[-1].line}" if own else f"{who} failed."]
    if trainer and (cause := _state_from_prepare_data(error, own, trainer)):
        lines.append(cause)
    return "\n".join([*lines, "".join(traceback.format_exception(error)).rstrip()])


def _state_from_prepare_data(
    error: Exception, frames: list[traceback.FrameSummary], trainer: Trainer
) -> str | None:
    task = Task.in_trainer(trainer)
    for owner in (task.model, task.data) if trainer.global_rank > 0 else ():
        code = getattr(getattr(type(owner), "prepare_data", None), "__code__", None)
        steps = dis.get_instructions(code) if code else ()
        for name in (step.argval for step in steps if step.opname == "STORE_ATTR"):
            unset = getattr(owner, name, None) is None
            missed = isinstance(error, AttributeError) and error.name == name
            if missed or (unset and any(f".{name}" in (frame.line or "") for frame in frames)):
                return (
                    f"  {type(owner).__name__}.prepare_data sets self.{name}, but Lightning calls "
                    "it on one process only, so the other ranks don't have that.\n"
                    f"  try: setting self.{name} in setup(), and only downloading in prepare_data()"
                )
    return None
