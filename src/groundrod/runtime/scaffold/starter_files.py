"""The three files of a new task.

The template's generator runs this file too, so it imports only the standard library.
"""

from pathlib import Path
from string import Template


def starter_files(package: str, name: str) -> dict[str, str]:
    """Return the text of each file, by its path in the project."""

    def read(source: str) -> str:
        text = Path(__file__).with_name(source).read_text(encoding="utf-8")
        text = text.replace("from .. import", "from $package.runtime import")
        return Template(text).substitute(package=package, name=name)

    return {
        f"src/{package}/tasks/{name}.py": read("starter.py"),
        f"configs/{name}.yaml": read("starter.yaml"),
        f"tests/tasks/test_{name}.py": read("test_starter.txt"),
    }
