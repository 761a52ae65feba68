"""Tell a command's own words from a script's, with none of the imports that a config needs."""

import re
from collections.abc import Sequence
from pathlib import Path

_PYTHON = re.compile(r"python[\d.]*(\.exe)?")


def split_script(words: Sequence[str]) -> tuple[Sequence[str], Sequence[str] | None]:
    """Split a command's words into its own and, if it has a `--`, the script's."""
    if "--" not in words:
        return words, None
    own, script = words[: words.index("--")], words[words.index("--") + 1 :]
    return own, script[1:] if script and _PYTHON.fullmatch(Path(script[0]).name) else script


def with_settings(words: Sequence[str], *settings: str) -> list[str]:
    """Add settings at the end of a command's own words."""
    own = split_script(words)[0]
    return [*own, *settings, *words[len(own) :]]
