"""Remember the configs, checkpoints and code that this project's own runs have stored.

Nothing inside a run folder can show where it was made, so the record is kept outside.
"""

import hashlib
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from ..errors import Refusal
from ..project import PACKAGE, SOURCE
from .sections import users_values
from .stored_file import read_whole

_STARTED_FROM = "started-from-files"
_CONSENT = f"{PACKAGE.upper()}_TRUST"  # passes a command's --trust on to its ranks


def remember(file: Path) -> None:
    with suppress(OSError, Refusal):  # then opening the run asks
        _note(_record(read_whole(file).values), "")


def remember_file(file: Path) -> None:
    with suppress(OSError):
        record, digest = _file_record(file)
        _note(record, f"{digest}\n")


def remember_remote(url: str) -> None:
    with suppress(OSError):
        _note(_remote_record(url), "")


def is_own_remote(url: str) -> bool:
    return _remote_record(url).exists()


def _remote_record(url: str) -> Path:
    return _home() / f"remote-{hashlib.sha256(url.encode()).hexdigest()}"


def may_run(file: Path) -> bool:
    return _CONSENT in os.environ or is_own_file(file)


def is_own_file(file: Path) -> bool:
    with suppress(OSError):
        record, digest = _file_record(file)
        return digest in record.read_text(encoding="utf-8").split()
    return False


@contextmanager
def consenting(given: bool) -> Iterator[None]:
    """If the user has given consent, let files from elsewhere run code within the block."""
    os.environ.pop(_CONSENT, None)
    os.environ.update({_CONSENT: "1"} if given else {})
    try:
        yield
    finally:
        os.environ.pop(_CONSENT, None)


def remember_start_from_file(config_file: Path) -> None:
    """Note the config of a run with `run.init_from`, since the run may lie anywhere."""
    with suppress(OSError):
        _note(_home() / _STARTED_FROM, json.dumps(str(config_file)) + "\n")


def started_from_files() -> list[Path]:
    with suppress(OSError, ValueError):
        lines = (_home() / _STARTED_FROM).read_text(encoding="utf-8").splitlines()
        return [Path(json.loads(line)) for line in lines]
    return []


def _note(record: Path, line: str) -> None:
    record.parent.mkdir(parents=True, exist_ok=True)
    (record.parent / ".gitignore").write_text("*\n", encoding="utf-8")
    with record.open("a", encoding="utf-8") as file:
        file.write(line)


def _file_record(file: Path) -> tuple[Path, str]:
    """Spread the digests over 256 lists, so that runs on several machines rarely share one."""
    with file.open("rb") as content:
        digest = hashlib.file_digest(content, "sha256").hexdigest()
    return _home() / f"files-{digest[:2]}", digest


def is_own(values: dict[str, Any]) -> bool:
    return _record(values).exists()


def _record(values: dict[str, Any]) -> Path:
    digest = hashlib.sha256(ascii(users_values(values)).encode()).hexdigest()
    return _home() / digest


def _home() -> Path:
    installed = SOURCE.parent.name != "src"
    home = Path.home() / f".{PACKAGE}" if installed else SOURCE.parents[1]
    return home / ".own-runs"
