"""What a probe found, and the file in which it tells the process that started it."""

import faulthandler
import os
from pathlib import Path
from typing import Literal, Self

from pydantic import BaseModel

from ..project import PACKAGE

RESULT_VARIABLE = f"{PACKAGE.upper()}_PROBE_RESULT"  # the path of that file


class ProbeResult(BaseModel, frozen=True):
    status: Literal["ok", "failed", "wrong values", "hung"]
    detail: str = ""

    @property
    def ok(self) -> bool:
        return self.status == "ok"

    def send(self) -> None:
        Path(os.environ[RESULT_VARIABLE]).write_bytes(self.model_dump_json().encode())

    @classmethod
    def read(cls, path: Path) -> Self | None:
        """Return the result of a probe that has ended, or None if it left none."""
        if (stacks := _stacks_file(path)).exists() and stacks.stat().st_size:
            return cls(status="hung", detail="it hung")
        return cls.model_validate_json(path.read_bytes()) if path.exists() else None


def end_as_hung_after(seconds: float) -> None:
    """Start a timer that ends this probe even if it is stuck outside Python."""
    stacks = _stacks_file(Path(os.environ[RESULT_VARIABLE])).open("wb")
    faulthandler.dump_traceback_later(seconds, exit=True, file=stacks)


def _stacks_file(result: Path) -> Path:
    return result.with_suffix(".stacks")
