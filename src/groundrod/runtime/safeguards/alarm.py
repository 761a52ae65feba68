"""What a safeguard does with a finding."""

import os
import warnings

from ..config.settings import Checks
from ..errors import Refusal
from ..protocol.channel import CHANNEL_VARIABLE, tell
from ..protocol.messages import Warned


class Alarm:
    def __init__(self, checks: Checks) -> None:
        self._checks = checks
        self._raised: set[str] = set()

    def error(self, kind: str, problem: str, fix: str) -> None:
        """Stop for something that is certainly wrong, unless the user wants only a warning."""
        if self._checks == "stop":
            raise Refusal(problem, fix)
        self.warn(kind, problem, fix)

    def warn(self, kind: str, problem: str, fix: str) -> None:
        """Warn of something that is probably wrong, once for each `kind`."""
        if self._checks == "off" or kind in self._raised:
            return
        self._raised.add(kind)
        text = str(Refusal(problem, fix))
        if CHANNEL_VARIABLE in os.environ:
            tell(Warned(text))
        else:
            warnings.warn(text, stacklevel=2)
