"""Describe an error with the user's line first, and with its cause if that is well known."""

import linecache
import traceback

from lightning.pytorch import Trainer

from ..common.config.secret_scan import secrets_in_file
from ..common.config.secrets import Secrets, without_found, without_known
from ..common.errors import Refusal
from ..common.protocol.messages import Crash
from ..common.user_code import is_users_file, place_in, users_line
from .compat.lightning_1x import written_for_1x
from .compat.loaders import frames_in_worker
from .compat.stacks import is_lost_worker, is_second_gradient, is_too_few_batches, wanted_a_gpu
from .safeguards.prepared_state import explain, prepared_attributes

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
    if cause := _known_cause(error, own, trainer):
        lines.append("  {}\n  try: {}".format(*cause))
    return _masked("\n".join([*lines, "".join(traceback.format_exception(error)).rstrip()]), own)


def _masked(text: str, own: list[traceback.FrameSummary]) -> str:
    """Hide what the supervisor can't know: the variables that the code sets, and keys in it."""
    files = {frame.filename: "".join(linecache.getlines(frame.filename)) for frame in own}
    written = (it for name, code in files.items() for it in secrets_in_file(code, name))
    return without_found(without_known(text, Secrets().spellings()), written)


def outline(error: BaseException, trainer: Trainer | None) -> Crash:
    frames = [*traceback.extract_tb(error.__traceback__), *frames_in_worker(error)]
    own = [frame for frame in frames if is_users_file(frame.filename)]
    text = str(error).strip()
    # An error from a loader worker has the worker's traceback in its text.
    line = text.rpartition("\n")[2] if frames_in_worker(error) else text.partition("\n")[0]
    name, fix = type(error).__name__, None
    problem = line if line.startswith(name) else f"{name}: {line}"
    step = trainer.global_step if trainer and trainer.state.fn == "fit" else None
    if isinstance(error, Refusal):
        problem, fix, step = error.problem, error.fix, step if error.step is None else error.step
    elif cause := _known_cause(error, own, trainer):
        problem, fix = cause
    where, problem = place_in(users_line(own)), _masked(problem, own)
    return Crash(where, problem, fix, wanted_a_gpu(error, frames), step)


def _known_cause(
    error: BaseException, frames: list[traceback.FrameSummary], trainer: Trainer | None
) -> tuple[str, str] | None:
    """Return the problem and its fix."""
    if (cause := written_for_1x(error)) or trainer is None:
        return cause
    for owner, name in prepared_attributes(trainer) if trainer.global_rank > 0 else ():
        unset = getattr(owner, name, None) is None
        missed = isinstance(error, AttributeError) and error.name == name
        if missed or (unset and any(f".{name}" in (frame.line or "") for frame in frames)):
            return explain(owner, name)
    if is_second_gradient(error):
        return (
            "A parameter got its gradient twice in one backward pass, which DDP can't average. "
            "Reentrant checkpointing does that to a layer that is used more than once.",
            "checkpoint(..., use_reentrant=False)",
        )
    if is_too_few_batches(error) and (ranks := trainer.world_size) > 1:
        return (
            f"Lightning counts batches for each rank, and each has 1/{ranks} of them.",
            f"dividing val_check_interval by {ranks}, or a larger limit_*_batches",
        )
    return None
