"""Where each value of a config was set, and how it was typed."""

from dataclasses import dataclass
from typing import Any

COMMAND_LINE = "command line"


@dataclass(frozen=True)
class Origin:
    where: str
    text: str | None = None  # a setting that wants a string gets this, not the parsed value


class Origins(dict[str, Origin]):
    """The origin of each value, by its dotted key."""

    def label(self, key: str) -> str:
        """Return the key with the place that set it, or that set its nearest parent."""
        known = key
        while known not in self and "." in known:
            known = known.rpartition(".")[0]
        name = key if key.isprintable() else ascii(key)
        return f"{name} ({self[known].where})" if known in self else name

    def on_command_line(self, key: str) -> bool:
        return key in self and self[key].where == COMMAND_LINE

    def as_typed(self, key: str, value: Any) -> Any:
        """Return `value` with each scalar replaced by the text that it was parsed from."""
        origin = self.get(key)
        if origin and origin.text is not None and "${" not in origin.text:
            return origin.text
        return self.items_as_typed(key, value)

    def items_as_typed(self, key: str, value: Any) -> Any:
        """Like `as_typed`, but a list that was typed as one word, `[2024, x]`, stays a list."""
        if isinstance(value, list):
            return [self.as_typed(f"{key}.{i}", item) for i, item in enumerate(value)]
        if isinstance(value, dict):
            return {name: self.as_typed(f"{key}.{name}", item) for name, item in value.items()}
        return value if value is None else str(value)
