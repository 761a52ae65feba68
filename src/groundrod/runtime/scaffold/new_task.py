"""`new NAME`: copy the starter task under another name."""

import keyword
import re
from pathlib import Path

from ..errors import Refusal
from ..project import PACKAGE, short_path
from .starter_files import starter_files


def write_task(name: str, root: Path) -> list[Path]:
    if not re.fullmatch(r"[A-Za-z]\w{0,39}", name, re.ASCII) or keyword.iskeyword(name):
        raise Refusal(
            f"{name!r} can't name a module.",
            "up to 40 letters, digits and underscores, such as my_task",
        )
    files = {root / path: text for path, text in starter_files(PACKAGE, name).items()}
    for path in files:
        for taken in path.parent.glob("*"):  # in any case and with any suffix
            if taken.stem.lower() == path.stem.lower():
                raise Refusal(f"{short_path(taken)} exists already.", "another name")
    for path, text in files.items():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(text.encode())
    return list(files)
