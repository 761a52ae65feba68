"""Tell from a rank's stack, or from its error, what torch was doing.

torch has no public way to ask, so this goes by the names of its files and functions.
"""

import re
import traceback
from collections.abc import Sequence
from types import CodeType

from ...common.protocol.messages import Activity

_COMPILER_FILES = ("convert_frame.py", "compile_fx.py")
_LOADER_WAIT = "_try_get_data"
_COLLECTIVE_FILES = ("distributed_c10d.py", "shared_sums.py")
_WORKER_DEATH = ("_try_get_data", "handler")  # the latter is torch's handler of SIGCHLD
# gloo and DDP raise a plain RuntimeError, so here alone errors are known by their words.
_LOST_PEER = re.compile(
    "(closed|reset) by peer|monitoredBarrier|gloo/transport|DistNetwork|ncclRemote"
)
_NO_GPU = re.compile(r"'(CUDA|MPS)' backend|for mps devices|torch\.cuda\.\w+ not available")
_MISMATCH = "Detected mismatch between collectives"
_SECOND_GRADIENT = "mark a variable ready only once"


def activity(stack: Sequence[CodeType]) -> Activity:
    """Name what a thread is busy with. `stack` has its innermost function first."""
    if any(code.co_filename.endswith(_COMPILER_FILES) for code in stack):
        return "compiling"
    if any(code.co_name == _LOADER_WAIT for code in stack):
        return "waiting for data"
    return "waiting for ranks" if stack[0].co_filename.endswith(_COLLECTIVE_FILES) else "computing"


def is_lost_peer(error: BaseException) -> bool:
    """Tell whether a collective has failed only because another rank has gone."""
    text = "".join(traceback.format_exception(error))
    return _LOST_PEER.search(text) is not None


def is_mismatch(error: BaseException) -> bool:
    """Tell whether `checked_collectives` has found that the ranks called different ones."""
    return isinstance(error, RuntimeError) and _MISMATCH in str(error)


def is_lost_worker(error: BaseException) -> bool:
    """Tell whether a DataLoader has raised `error` because one of its workers has died."""
    frames = traceback.extract_tb(error.__traceback__)
    in_loader = frames and re.search(r"torch.utils.data.", frames[-1].filename)
    return isinstance(error, RuntimeError) and bool(in_loader) and frames[-1].name in _WORKER_DEATH


def wanted_a_gpu(error: BaseException, frames: Sequence[traceback.FrameSummary]) -> bool:
    """Tell whether `error` comes from asking for a GPU where there is none."""
    starting = any(frame.name == "_lazy_init" for frame in frames)
    return starting or _NO_GPU.search(str(error)) is not None


def is_second_gradient(error: BaseException) -> bool:
    """Tell whether DDP's reducer has got two gradients for one parameter."""
    return isinstance(error, RuntimeError) and _SECOND_GRADIENT in str(error)


def is_too_few_batches(error: BaseException) -> bool:
    """Tell whether Lightning has rejected a `val_check_interval` or a limit for a short loader."""
    frames = traceback.extract_tb(error.__traceback__)
    place = frames[-1].name if frames else None
    return place == "_parse_num_batches" or (place == "setup_data" and type(error) is ValueError)
