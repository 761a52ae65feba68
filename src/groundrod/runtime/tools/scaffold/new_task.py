"""`new NAME`: copy a starting point under another name."""

import keyword
import re
import tomllib
from pathlib import Path

from ...common.errors import Refusal
from ...common.project import PACKAGE, short_path
from ...common.storage.atomic_write import replacing
from . import samples
from .starter_files import starter_files

_SAMPLES = {"table": samples.table, "text": samples.text, "language": samples.language}
_TABLES = ("pandas>=2.2", "pyarrow>=17", "python-calamine>=0.3")
_MODELS = ("transformers>=4.56",)
_DEPENDENCIES = {"table": _TABLES, "text": (*_TABLES, *_MODELS), "language": _MODELS}


def write_task(name: str, root: Path, kind: str = "plain") -> list[Path]:
    if not re.fullmatch(r"[A-Za-z]\w{0,39}", name, re.ASCII) or keyword.iskeyword(name):
        raise Refusal(
            f"{name!r} can't name a module.",
            "up to 40 letters, digits and underscores, such as my_task",
        )
    source, tasks = "starter" if kind == "plain" else kind, root / "src" / PACKAGE / "tasks"
    files = {root / path: text for path, text in starter_files(PACKAGE, name, source).items()}
    sample = _SAMPLES[kind](name) if kind in _SAMPLES else {}
    for path in (*files, *(tasks / each.partition("/")[0] for each in sample)):
        for taken in path.parent.glob("*"):  # in any case and with any suffix
            if taken.stem.lower() == path.stem.lower():
                raise Refusal(f"{short_path(taken)} exists already.", "another name")
    files |= {tasks / path: text for path, text in sample.items()}
    for path, text in files.items():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(text.encode())
    return list(files)


def add_dependencies(root: Path, kind: str) -> str | None:
    """Put what a kind of task needs into pyproject.toml, and return a line for the screen."""
    if not (needed := _DEPENDENCIES.get(kind)):
        return None
    path = root / "pyproject.toml"
    try:
        text = path.read_bytes().decode()
        before = tomllib.loads(text)["project"]["dependencies"]
        if not (missing := [it for it in needed if _name(it) not in map(_name, before)]):
            return None
        end = "\r\n" if "\r\n" in text else "\n"
        lines = "".join(f'{end}    "{each}",' for each in missing)
        text = re.sub(r"(?m)^dependencies *= *\[", lambda start: start[0] + lines, text, count=1)
        if tomllib.loads(text)["project"]["dependencies"] == missing + before:
            with replacing(path) as file:
                file.write(text.encode())
            return f"added {', '.join(missing)} to pyproject.toml, for make to install"
    except (OSError, ValueError, KeyError):
        pass
    return f"Add these to the dependencies in pyproject.toml: {', '.join(needed)}"


def _name(requirement: str) -> str:
    return re.split(r"[^\w.-]", requirement)[0].lower()
