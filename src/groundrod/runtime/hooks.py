"""The optional hooks of a task. Each may be on its DataModule or on its module."""

from typing import Any

from .errors import Refusal

_EXAMPLES = {
    "read_input": "def read_input(self, path): return torch.from_numpy(numpy.load(path))",
    "class_names": 'class_names = ["cat", "dog"]',
    "example_input_array": "self.example_input_array = torch.zeros(2, 3, 64, 64), in __init__",
}


def find(name: str, *owners: object) -> Any:
    values = (getattr(owner, name, None) for owner in owners)
    return next((value for value in values if value is not None), None)


def missing(name: str, purpose: str) -> Refusal:
    return Refusal(f"{purpose}, the task needs the hook {name}.", _EXAMPLES[name])


def class_names(*owners: object) -> list[str] | None:
    names = find("class_names", *owners)
    return None if names is None else [*map(str, names() if callable(names) else names)]
