"""What a safeguard does with a finding."""

import os
import warnings

from ...common.config.settings import Checks
from ...common.errors import Refusal
from ...common.protocol.channel import CHANNEL_VARIABLE, tell
from ...common.protocol.messages import Warned


class Alarm:
    def __init__(self, checks: Checks) -> None:
        self._checks = checks
        self._raised: set[str] = set()

    def error(
        self, kind: str, problem: str, fix: str, where: str | None = None, step: int | None = None
    ) -> None:
        """Stop for something that is certainly wrong, unless the user wants only a warning."""
        refusal = Refusal(problem, fix)
        refusal.step = step
        if self._checks == "stop":
            raise refusal
        self._give(Warned(kind, refusal, where, certain=True))

    def warn(self, kind: str, problem: str, fix: str, where: str | None = None) -> None:
        """Warn of something that is probably wrong, once for each `kind`."""
        self._give(Warned(kind, Refusal(problem, fix), where, certain=False))

    def _give(self, warning: Warned) -> None:
        if self._checks == "off" or warning.kind in self._raised:
            return
        self._raised.add(warning.kind)
        if CHANNEL_VARIABLE in os.environ:
            tell(warning)
        else:
            warnings.warn(str(warning.problem), stacklevel=3)
