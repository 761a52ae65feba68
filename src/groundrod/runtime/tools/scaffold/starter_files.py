"""The three files of a new task.

The template's generator runs this file too, so it imports only the standard library.
"""

from pathlib import Path
from string import Template

_LEARNED = {"language": 'run.metrics["val/loss"] < 0.5'}


def starter_files(package: str, name: str, source: str = "starter") -> dict[str, str]:
    """Return the text of each file, by its path in the project."""
    learned = _LEARNED.get(source, 'run.metrics["test/acc"] > 0.95')

    def read(file: str) -> str:
        text = Path(__file__).with_name(file).read_text(encoding="utf-8")
        text = text.replace("from ... import", "from $package.runtime import")
        return Template(text).safe_substitute(package=package, name=name, learned=learned)

    return {
        f"src/{package}/tasks/{name}.py": read(f"{source}.py"),
        f"configs/{name}.yaml": read(f"{source}.yaml"),
        f"tests/tasks/test_{name}.py": read("test_starter.txt"),
    }
