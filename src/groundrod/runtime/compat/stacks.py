"""Tell from a rank's stack, or from its error, what torch was doing.

torch has no public way to ask, so this goes by the names of its files and functions.
"""

import re
import traceback
from collections.abc import Sequence
from types import CodeType

from ..protocol.messages import Activity

_COMPILER_FILES = ("convert_frame.py", "compile_fx.py")
_LOADER_WAIT = "_try_get_data"
_COLLECTIVE_PLACES = ("distributed", "run_backward", "strategies")
# gloo raises a plain RuntimeError for everything, so here alone an error is known by its words.
_LOST_PEER = re.compile("(closed|reset) by peer|monitoredBarrier|gloo/transport|DistNetwork")


def activity(stack: Sequence[CodeType]) -> Activity:
    """Name what a thread is busy with. `stack` has its innermost function first."""
    if any(code.co_filename.endswith(_COMPILER_FILES) for code in stack):
        return "compiling"
    if any(code.co_name == _LOADER_WAIT for code in stack):
        return "waiting for data"
    innermost = f"{stack[0].co_filename} {stack[0].co_name}"
    return "waiting for ranks" if any(it in innermost for it in _COLLECTIVE_PLACES) else "computing"


def is_lost_peer(error: BaseException) -> bool:
    """Tell whether a collective has failed only because another rank has gone."""
    text = "".join(traceback.format_exception(error))
    return _LOST_PEER.search(text) is not None
