"""Copy the template's own files into a new project, under the user's package name.

A line that ends in the comment `only: NAME ...` is kept if one of the names is a chosen example.
A comment line `in a project: TEXT` becomes TEXT. Neither applies to runtime/, which is copied as
it is, so that it is the same in every project.
"""

import json
import re
import runpy
from collections.abc import Iterator
from datetime import date
from pathlib import Path
from typing import Any

EXAMPLES = {
    "all": {"mnist", "image_folder", "a3c", "evolve"},
    "mnist": {"mnist", "image_folder"},
    "a3c": {"a3c"},
    "none": {"starter"},
}
SHIPPED = (
    ".dockerignore",
    ".gitattributes",
    ".github/workflows/ci.yml",
    ".gitignore",
    "Dockerfile",
    "Makefile",
    "pyproject.toml",
    "configs/base.yaml",
    "docs/*.md",
    "scripts/install.py",
    "scripts/train.sbatch",
    "src/groundrod/*",
    "src/groundrod/tasks/__init__.py",
    "tests/*.py",
)
PER_EXAMPLE = (
    "configs/{}*.yaml",
    "docs/examples/{}*",
    "src/groundrod/tasks/{}/*",
    "sweeps/{}*.yaml",
    "tests/tasks/test_{}*.py",
)
BINARY = (".npz", ".png")

_LINE = re.compile(r"^(.*\S) +# only: ([\w ]+)\n", re.MULTILINE)
_PROJECT_LINE = re.compile(r"^( *)# in a project: ?", re.MULTILINE)


def assemble(root: Path, project: Path, answers: dict[str, str]) -> None:
    marker = project / "INCOMPLETE.md"
    keep_existing = marker.stat().st_size == 0
    for name, content in _files(root, answers):
        target = project / name
        if not (keep_existing and target.exists()):
            target.parent.mkdir(parents=True, exist_ok=True)
            target.write_bytes(content)
    marker.unlink()


def _files(root: Path, answers: dict[str, str]) -> Iterator[tuple[str, bytes]]:
    chosen, package = EXAMPLES[answers["examples"]], answers["package_name"]
    patterns = [*SHIPPED, *(each.format(name) for name in chosen for each in PER_EXAMPLE)]
    patterns += ["src/groundrod/tasks/pictures.py"] if "mnist" in chosen else []
    paths = (path for pattern in patterns for path in root.glob(pattern) if path.is_file())
    sources = {path.relative_to(root).as_posix(): path for path in paths}
    for name, path in sources.items():
        if path.suffix in BINARY:
            content = path.read_bytes()
        else:
            text = _select(path.read_text(encoding="utf-8"), chosen).replace("groundrod", package)
            content = _personalise(name, text, answers).encode()
        yield name.replace("groundrod", package), content

    runtime = root / "src/groundrod/runtime"
    for name, content in _module(runtime / "scaffold/manifest.py")["vendored_files"](
        runtime
    ).items():
        yield f"src/{package}/runtime/{name}", content
    if "starter" in chosen:  # what `new starter` would write
        starter_files = _module(runtime / "tools/scaffold/starter_files.py")["starter_files"]
        for name, text in starter_files(package, "starter").items():
            yield name, text.encode()

    licence = (root / "licenses" / f"{answers['license']}.txt").read_text(encoding="utf-8")
    yield (
        "LICENSE",
        licence.replace("<holder>", f"{date.today().year} {answers['author']}").encode(),
    )


def _module(path: Path) -> dict[str, Any]:
    """Run one of the runtime's files alone. Its dependencies are not installed yet."""
    return runpy.run_path(str(path))


def _select(text: str, chosen: set[str]) -> str:
    text = _PROJECT_LINE.sub(r"\1", text)
    return _LINE.sub(lambda m: f"{m[1]}\n" if chosen & set(m[2].split()) else "", text)


def _personalise(name: str, text: str, answers: dict[str, str]) -> str:
    lines = {}
    if name == "pyproject.toml":
        licence = answers["license"].replace("Proprietary", "LicenseRef-Proprietary")
        lines = {
            "description = ": _quoted(" ".join(answers["description"].splitlines())),
            "authors = ": f"[{{ name = {_quoted(answers['author'])} }}]"
            if answers["author"]
            else "[]",
            "license = ": _quoted(licence),
        }
    elif name == "configs/base.yaml":
        for key in ("project", "entity"):
            literal = answers[f"wandb_{key}"].replace("${", r"\${")  # not an interpolation
            # Single quotes, in which YAML reads no escapes.
            lines[f"  {key}: "] = "'" + literal.replace("'", "''") + "'" if literal else "null"
    for start, value in lines.items():
        before, _, rest = text.partition(f"\n{start}")
        text = f"{before}\n{start}{value}\n" + rest.partition("\n")[2]
    return text


def _quoted(text: str) -> str:
    """A TOML string."""
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")
