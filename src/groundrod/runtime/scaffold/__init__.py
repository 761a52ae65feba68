"""`new NAME`: copy the starter task under another name."""

import keyword
import re
from pathlib import Path

from ..errors import Refusal
from ..project import CONFIGS, PACKAGE, short_path


def write_task(name: str, root: Path = CONFIGS.parent) -> list[Path]:
    tasks = root / "src" / PACKAGE / "tasks"
    if not tasks.is_dir():
        raise Refusal("new writes into the project's source, but this copy was installed from it.")
    if not re.fullmatch(r"[A-Za-z]\w{0,39}", name, re.ASCII) or keyword.iskeyword(name):
        raise Refusal(
            f"{name!r} can't name a module.",
            "up to 40 letters, digits and underscores, such as my_task",
        )
    targets = {
        "starter.py": tasks / f"{name}.py",
        "starter.yaml": root / "configs" / f"{name}.yaml",
        "test_starter.txt": root / "tests" / "tasks" / f"test_{name}.py",
    }
    for target in targets.values():
        for taken in target.parent.glob("*"):  # in any case and with any suffix
            if taken.stem.lower() == target.stem.lower():
                raise Refusal(f"{short_path(taken)} exists already.", "another name")
    for source, target in targets.items():
        text = Path(__file__).with_name(source).read_text(encoding="utf-8")
        target.parent.mkdir(parents=True, exist_ok=True)
        target.write_bytes(re.sub(r'(?<=tasks\.)starter|(?<=")starter', name, text).encode())
    return list(targets.values())
